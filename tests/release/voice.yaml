# The kinds and keys of the first release that cannot share a file with those of pipeline.yaml.
model: Qwen/Qwen-Image
stages:
  listener: {kind: whisper.listener, model: openai/whisper-small, gpus: [], defaults: {language: 'no'}}
  thinker: {kind: chat.thinker, from: listener, model: Qwen/Qwen3-0.6B, gpus: [], dtype: int8}
  talker:
    kind: piper.talker
    from: thinker
    model: rhasspy/piper-voices/en_US-ljspeech-medium
    defaults: {voice: en_US-ljspeech-medium, speed: 1.25, max_tokens: 9000}
  diffusion: {kind: diffusers.pipeline, from: thinker, cache: {type: first_block, threshold: 0.1}}
