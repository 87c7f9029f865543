format: 1
name: desk
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
system_prompt: "You work at a h\xF4tel's front desk.\nBe brief.\n"
limits: {max_text_bytes: 65536, max_media_bytes: 16777216, max_files: 8, max_image_pixels: 20000000, max_audio_seconds: 120,
  max_video_seconds: 60, max_requests: 64, max_request_seconds: 900.0, max_input_idle_seconds: 30.5, max_step_seconds: 300.0,
  max_buffer_bytes: 268435456, max_output_bytes: 134217728}
handlers: {text: 'FOLDER/filters.py:Redact', audio: 'marks.audio:watermark'}
remote_tls: {root_certificates: FOLDER/ca.pem, private_key: FOLDER/key.pem,
  certificate_chain: FOLDER/certificate.pem}
scheduling: fcfs
spans: device
stages:
  thinker:
    kind: qwen3_omni.thinker
    gpus: [0, 1]
    engine: vllm
    engine_args: {quantization: fp8, enforce_eager: true, max_num_batched_tokens: 4096}
    dtype: bfloat16
    gpu_memory_gb: 70.0
    max_model_len: 8192
    max_batch_size: 16
    defaults:
      temperature: 0.7
      top_p: 0.9
      top_k: 40
      repetition_penalty: 1.05
      max_tokens: 512
      min_tokens: 1
      ignore_eos: false
      stop: ['


          ', END]
      tool_choice: none
      chat_template_kwargs: {enable_thinking: false}
    max_image_tokens: 512
    max_video_tokens: 2048
  talker:
    kind: qwen3_omni.talker
    from: thinker
    gpus:
    - [2]
    - [3]
    remote: ['127.0.0.1:8101', 'dns:///localhost:8102']
    defaults: {temperature: 0.7, top_p: 0.9, top_k: 40, repetition_penalty: 1.05, voice: Chelsie}
  code2wav:
    kind: qwen3_omni.code2wav
    from: talker
    gpus: [2]
    replicas: 2
    dtype: float16
  image_thinker:
    kind: z_image.thinker
    from: thinker
    model: FOLDER/z-image
    gpus: [3]
    engine: native
  diffusion:
    kind: z_image.diffusion
    from: image_thinker
    model: FOLDER/z-image
    gpus: [4, 5]
    defaults:
      width: 768
      height: 512
      num_inference_steps: 9
      guidance_scale: 0
      negative_prompt: blurred
      preview_interval: 3
      loras:
      - {name: ink, scale: 0.8}
    loras: {ink: FOLDER/ink.safetensors, oil: example/oil/oil.safetensors}
    offload: layerwise
    shards: 2
    max_pixels: 1763584
    max_steps: 60
    warmup: {num_inference_steps: 3}
  film:
    kind: diffusers.pipeline
    model: FOLDER/wan
    gpus: []
    defaults: {strength: 0.5, num_frames: 17, fps: 12, guidance_scale_2: 3.5}
    compile: true
    cache: {type: taylorseer, cache_interval: 4, disable_cache_before_step: 2}
    warmup: false
    pipeline_class: WanImageToVideoPipeline
    max_images: 1
    color_format: RGBA
    audio_input: none
    audio_output: true
    sample_rate: 16000
    size_multiple: 16
    max_frames: 49
    max_seconds: 30
