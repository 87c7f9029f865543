# Each key that the first release documents, as its users may have written it. This file never changes.
format: 1
name: desk
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
system_prompt: |
  You work at a hôtel's front desk.
  Be brief.
scheduling: fcfs
spans: device
limits:
  max_text_bytes: 65_536
  max_media_bytes: 0x1000000
  max_files: 8
  max_image_pixels: 20000000
  max_audio_seconds: 120
  max_video_seconds: 60
  max_requests: 64
  max_buffer_bytes: 268435456
  max_output_bytes: 134217728
  max_request_seconds: 900
  max_input_idle_seconds: 30.5
  max_step_seconds: 300
handlers: {text: ./filters.py:Redact, audio: marks.audio:watermark}
remote_tls:
  root_certificates: ./ca.pem
  private_key: ./key.pem
  certificate_chain: ./certificate.pem
stages:
  thinker:
    kind: qwen3_omni.thinker
    gpus: [0, 1]
    engine: vllm
    engine_args: {quantization: fp8, enforce_eager: yes, max_num_batched_tokens: 4096}
    dtype: bfloat16
    max_model_len: 8192
    max_batch_size: 16
    gpu_memory_gb: 70
    max_image_tokens: 512
    max_video_tokens: 2048
    defaults:
      <<: &sampling {temperature: .7, top_p: 0.9, top_k: 40, repetition_penalty: 1.05}
      max_tokens: 512
      min_tokens: 1
      ignore_eos: no
      stop: ["\n\n", END]
      tool_choice: none
      chat_template_kwargs: {enable_thinking: off}
  talker:
    kind: qwen3_omni.talker
    from: thinker
    gpus: [[2], [3]]
    remote: ["127.0.0.1:8101", "dns:///localhost:8102"]
    defaults: {<<: *sampling, voice: Chelsie}
  code2wav: {kind: qwen3_omni.code2wav, from: talker, gpus: [2], replicas: 2, dtype: float16}
  image_thinker: {kind: z_image.thinker, from: thinker, model: ./z-image, gpus: [3], engine: native}
  diffusion:
    kind: z_image.diffusion
    from: image_thinker
    model: ./z-image
    gpus: [4, 5]
    offload: layerwise
    shards: 2
    compile: Off
    max_pixels: 1763584
    max_steps: 60
    loras: {ink: ./ink.safetensors, oil: example/oil/oil.safetensors}
    warmup: {num_inference_steps: 3}
    defaults:
      width: 768
      height: 512
      num_inference_steps: 9
      guidance_scale: 0
      negative_prompt: blurred
      preview_interval: 3
      loras: [{name: ink, scale: 0.8}]
  # It makes what the others do not: video.
  film:
    kind: diffusers.pipeline
    model: ./wan
    gpus: []
    pipeline_class: WanImageToVideoPipeline
    trust_remote_code: no
    compile: yes
    cache: {type: taylorseer, cache_interval: 4, disable_cache_before_step: 2}
    warmup: no
    max_images: 1
    color_format: RGBA
    audio_input: none
    audio_output: on
    sample_rate: 16000
    size_multiple: 16
    max_frames: 49
    max_seconds: 30
    defaults: {strength: 0.5, num_frames: 17, fps: 12, guidance_scale_2: 3.5}
