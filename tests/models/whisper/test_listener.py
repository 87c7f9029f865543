from itertools import islice

import jiwer
import numpy as np
import pytest

from tests import media
from tests.engines.test_audio import encode, tone
from tests.jobs import Driven
from tests.models.piper.speaking import RATE, resample, speak, transcribe, words
from triton_omni.engines.stage import Job
from triton_omni.models.whisper import entry
from triton_omni.protocol.errors import SetupError
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.messages import Array, Media, Start

QUESTION = "Can you tell me a story about a mountain?"
TONES = (encode([tone(16000) * (1 - number / 100)], 16000) for number in range(99))  # none is heard twice


@pytest.fixture(scope="module")
def listener():
    return entry.load(StageConfig("openai/whisper-base"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    entry.write_tiny(folder)
    return entry.load(StageConfig(str(folder), max_batch_size=2))


@pytest.fixture(scope="module")
def question():
    return speak(QUESTION).samples


def add(stage, *files, wants=("transcript",), **params):
    sent = []
    given = tuple(
        Media("audio", Array("uint8", (len(file),), file), f"audio {n}") for n, file in enumerate(files, 1)
    )
    job = Job(Start(str(id(sent)), frozenset(wants), params, 0, 60, media=given), sent.append)
    with job.guard():
        stage.add(job)
        stage._hearings[job.id].decoding.exception()  # so that the tests know which jobs share a batch
    return job, sent


def run(stage, *added):
    while stage.step():
        pass
    for job, _ in added:
        stage.remove(job)
    return [sent for _, sent in added]


def hear(stage, *files, **params):
    [[transcript, finished]] = run(stage, add(stage, *files, **params))
    assert finished.reason == "stop"
    return transcript.text


def test_the_transcript_equals_transformers_own(listener, question):
    assert hear(listener, encode([question], RATE), language="English") == transcribe(question).strip()


def test_jobs_in_one_batch_each_get_their_own_words(listener, question):
    files = [
        encode([resample(question, 96000)], 96000, codec="pcm_s24le"),
        encode([speak("Thank you very much.").samples], RATE, "mp3", "libmp3lame"),
        b"not audio",
        encode([0 * resample(question, 48000), resample(question, 48000)], 48000, "webm", "libopus"),
    ]
    *_, bad, _ = sent = run(listener, *(add(listener, file) for file in files))
    heard = [words(each[0].text) for each in sent if each is not bad]
    assert heard == [words(QUESTION), "thank you very much", words(QUESTION)]
    assert bad[0].status == 400 and bad[0].message.startswith("audio 1 is not")


def test_a_long_recording_and_a_second_file_are_heard_whole(listener, question):
    text = (
        "The train left the station early in the morning. We passed green fields and small farms. "
        "A woman across from me was reading a book about birds. At noon we stopped beside a lake. "
        "Some children were swimming in the cold water. Later the sky grew dark and it began to rain. "
        "I fell asleep and dreamed about my old school. When I woke up, the mountains were very close. "
        "My brother was waiting for me with his dog. We walked home together and had soup for dinner."
    )
    samples = speak(text, speed=0.85).samples
    assert len(samples) > 31 * RATE
    heard = hear(listener, encode([samples], RATE), encode([question], RATE))
    assert jiwer.wer(words(f"{text} {QUESTION}"), words(heard)) <= 0.05


@pytest.mark.parametrize("level", [0, 0.01])
def test_silence_and_hiss_give_no_words(listener, level):
    noise = np.random.default_rng(0).normal(0, level, 3 * RATE).astype(np.float32)
    assert hear(listener, encode([noise], RATE)) == ""


def test_the_tiny_model_hears_a_little_noise(tiny):
    assert 0 < len(hear(tiny, next(TONES))) < 20


def test_an_unknown_language_is_refused(tiny):
    [[failed]] = run(tiny, add(tiny, next(TONES), language="French"))
    assert (failed.status, failed.message) == (400, "unknown language 'French'; known: de, en")


def test_no_transcript_is_sent_unless_it_is_wanted(tiny):
    [[finished]] = run(tiny, add(tiny, next(TONES), wants=()))
    assert finished.reason == "stop"


def test_a_long_recording_holds_up_no_short_one(tiny):
    long = add(tiny, *islice(TONES, 8))
    for _ in range(3):
        tiny.step()
    short = add(tiny, next(TONES))
    while not short[0].ended:
        tiny.step()
    assert not long[0].ended
    assert [len(sent[0].text.split()) for sent in run(tiny, long, short)] == [8, 1]


def test_a_job_that_leaves_a_batch_harms_no_other(tiny):
    leaves, stays = add(tiny, *islice(TONES, 2)), add(tiny, file := next(TONES))
    for _ in range(5):
        tiny.step()
    leaves[0].finish("abort")
    tiny.remove(leaves[0])
    assert run(tiny, stays)[0][0].text == hear(tiny, file + bytes(2))


def test_a_file_that_comes_again_is_not_heard_again(tiny):
    words = hear(tiny, file := next(TONES))
    job, sent = add(tiny, file)
    tiny.step()
    assert (job.ended, sent[0].text) == (True, words)
    tiny.remove(job)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SetupError, match="this stage runs whisper"):
        entry.fetch(str(tmp_path))


def test_a_draft_hears_the_windows_that_cannot_change_and_the_whole_hears_only_the_rest(tiny, monkeypatch):
    def lengths(samples, partial=False):
        heard.clear()
        file = media.wav(samples)
        given = (Media("audio", Array("uint8", (len(file),), file), partial=partial),)
        job = Driven(tiny, wants=["transcript"], media=given).run()
        return list(heard), job.sent[0].text

    heard, transcribe_all, recording = [], tiny._recognizer.transcribe, media.noise(50)
    monkeypatch.setattr(
        tiny._recognizer,
        "transcribe",
        lambda each: heard.extend(len(w.samples) for w in each) or transcribe_all(each),
    )
    (first, last), whole = lengths(recording)
    tiny.reset_caches()
    assert lengths(recording[: 34 * media.RATE], partial=True) == ([], "")
    assert lengths(recording[: 36 * media.RATE], partial=True)[0] == [first]
    assert lengths(recording) == ([last], whole)


def test_a_recording_that_raises_in_a_batch_fails_alone(tiny, monkeypatch):
    def encode_all(windows):
        if any(len(each.samples) == 12_345 for each in windows):
            raise RuntimeError("a bad window")
        return real(windows)

    real = tiny._recognizer._encode
    monkeypatch.setattr(tiny._recognizer, "_encode", encode_all)
    good, bad = run(tiny, add(tiny, next(TONES)), add(tiny, media.wav(media.noise(1)[:12_345])))
    assert (good[-1].reason, bad[-1].status) == ("stop", 500)
