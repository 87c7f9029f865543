model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  listener: {kind: whisper.listener, model: openai/whisper-base}
  thinker: {kind: chat.thinker, from: listener, defaults: {chat_template_kwargs: {enable_thinking: false}}}
  talker: {kind: piper.talker, from: thinker, model: rhasspy/piper-voices/en_US-ljspeech-medium}
