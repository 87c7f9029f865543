// Records one spoken turn.

const REASONS = {
  NotAllowedError: "The browser was not allowed to use the microphone. Allow it in this site's settings.",
  NotFoundError: "There is no microphone.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/**
 * Calls `report(seconds, level)` several times a second, with a level from 0 to 1.
 * Gives `finish()`, which lets go of the microphone and resolves to the recording.
 */
export async function record(report) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow a microphone only over HTTPS or on localhost.");
  // Nothing plays during a turn, and these filters only blur the words.
  const audio = { echoCancellation: false, noiseSuppression: false };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((cause) => {
    throw new Error(REASONS[cause.name] ?? `The microphone failed: ${cause.message}`, { cause });
  });
  const recorder = new MediaRecorder(stream);
  // It also stops by itself, when the microphone is unplugged.
  const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();

  const context = new AudioContext();
  const analyser = new AnalyserNode(context);
  context.createMediaStreamSource(stream).connect(analyser);
  const samples = new Float32Array(analyser.fftSize);
  const began = performance.now();
  const timer = setInterval(() => {
    analyser.getFloatTimeDomainData(samples);
    report((performance.now() - began) / 1000, Math.min(1, Math.max(...samples.map(Math.abs))));
  }, 100);

  return async function finish() {
    clearInterval(timer);
    if (recorder.state !== "inactive") recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    context.close();
    const data = await recorded;
    return new File([data], "recording", { type: data.type.replace(/^video/, "audio") || "audio/webm" });
  };
}
