format: 1
name: omni
model: Qwen/Qwen-Image
stages:
  listener:
    kind: whisper.listener
    model: openai/whisper-small
    gpus: []
    defaults: {language: 'no'}
  thinker:
    kind: chat.thinker
    from: listener
    model: Qwen/Qwen3-0.6B
    gpus: []
    dtype: int8
  talker:
    kind: piper.talker
    from: thinker
    model: rhasspy/piper-voices/en_US-ljspeech-medium
    gpus: []
    defaults: {voice: en_US-ljspeech-medium, speed: 1.25, max_tokens: 9000}
  diffusion:
    kind: diffusers.pipeline
    from: thinker
    gpus: [0]
    cache: {type: first_block, threshold: 0.1}
