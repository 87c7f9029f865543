format: 1
name: omni
system_prompt: Be brief.
limits: {max_text_bytes: 4096}
stages:
  thinker:
    kind: chat.thinker
    model: ../omni/tiny/chat
    gpus: []
    defaults: {max_tokens: 7, ignore_eos: true}
  talker:
    kind: piper.talker
    from: thinker
    model: ../omni/tiny/piper
    gpus: []
