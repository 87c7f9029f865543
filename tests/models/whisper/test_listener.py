import json
import re
import shutil
from concurrent.futures import wait
from dataclasses import replace
from itertools import count, islice
from threading import Event
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest

from tests import media
from tests.engines.test_audio import encode, tone
from tests.engines.test_weights import refused, spoil
from tests.jobs import Driven
from tests.models.piper.speaking import RATE, resample, speak, transcribe, words
from tests.models.whisper.espeak import espeak
from triton_omni.engines import audio
from triton_omni.engines.stage import Job
from triton_omni.models.whisper import entry
from triton_omni.protocol.errors import SetupError
from triton_omni.protocol.kinds import InputLimits, StageConfig
from triton_omni.protocol.messages import Array, Media, Start

QUESTION = "Can you tell me a story about a mountain?"
TONES = (encode([tone(16000) * (1 - number / 100)], 16000) for number in range(99))  # none is heard twice


@pytest.fixture(scope="module")
def listener():
    return entry.load(StageConfig("openai/whisper-base"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    entry.write_tiny(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture(scope="module")
def tiny(folder):
    return entry.load(StageConfig(str(folder), max_batch_size=2))


@pytest.fixture(scope="module")
def question():
    return speak(QUESTION).samples


@pytest.fixture(autouse=True)
def steps_of_equal_time(monkeypatch):
    """So that the order of work does not depend on how busy the machine is."""
    monkeypatch.setattr(
        "triton_omni.models.whisper.listener.time", SimpleNamespace(monotonic=count().__next__)
    )


def add(stage, *files, wants=("transcript",), decoded=True, **params):
    sent = []
    given = tuple(
        Media("audio", Array("uint8", (len(file),), file), f"audio {n}") for n, file in enumerate(files, 1)
    )
    job = Job(Start(str(id(sent)), frozenset(wants), params, 0, 60, media=given), sent.append)
    with job.guard():
        stage.add(job)
        hearing = stage._hearings[job.id]
        while decoded and (pending := hearing.reading or hearing.decoding):
            wait([pending])  # so that the tests know which jobs share a batch
            stage._attend(hearing)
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


def joined(*parts):
    pause = np.zeros(RATE // 4, np.float32)
    return encode([np.concatenate([each for part in parts for each in (part, pause)])], RATE)


def robot(*arguments):
    return np.frombuffer(espeak(*arguments), np.int16) / np.float32(32768)


def test_a_quiet_sentence_after_a_loud_one_is_heard(listener, question):
    quiet = "My brother was waiting for me."
    assert words(hear(listener, joined(question, speak(quiet).samples / 50))) == words(f"{QUESTION} {quiet}")


@pytest.mark.parametrize(
    ("language", "text", "word", "order"),
    [
        ("es", "Buenos días, me gustaría reservar una mesa para dos personas.", "mesa", 1),
        ("de", "Guten Morgen, ich möchte einen Tisch für zwei Personen reservieren.", "guten morgen", -1),
    ],
    ids=["Spanish first", "German last"],
)
def test_each_sentence_is_heard_in_its_own_language(listener, question, language, text, word, order):
    heard = hear(listener, joined(*[robot(text, language), question][::order]))
    assert words(QUESTION) in words(heard)
    assert word in heard.lower()


def test_an_ordinary_sentence_takes_one_pass(listener, question, monkeypatch):
    whisper, passes = listener._recognizer.whisper, []
    real = whisper.write
    monkeypatch.setattr(whisper, "write", lambda *given: passes.append(given) or real(*given))
    breath = np.random.default_rng(0).normal(0, 0.02, RATE).astype(np.float32) * np.hanning(RATE)
    assert words(hear(listener, joined(breath.astype(np.float32), question))) == words(QUESTION)
    assert len(passes) == 1


def test_a_speaker_who_repeats_is_no_loop(listener):
    assert words(hear(listener, joined(*[speak("Open the door.").samples] * 7))).count("open the door") == 7


def test_a_loop_is_not_passed_on(listener):
    heard = run(listener, add(listener, joined(robot("zero " * 8 + "one", "en-us", 150))))[0][0].text
    assert 0 < len(heard.split()) <= 20


def test_words_that_whisper_is_sure_of_are_kept_though_it_doubts_that_there_is_speech(
    listener, question, monkeypatch
):
    whisper = listener._recognizer.whisper
    real = whisper._attempt
    monkeypatch.setattr(whisper, "_attempt", lambda *given: replace(real(*given), no_speech=0.9))
    assert words(hear(listener, joined(question))) == words(QUESTION)


@pytest.mark.parametrize(("sure", "reason"), [(True, "stop"), (False, "length")])
def test_a_loop_is_decoded_again_and_only_likely_words_replace_it(tiny, monkeypatch, sure, reason):
    def extend(ids, cache):
        """After "x", "a" for ever is a little likelier than the end."""
        first = cache.length == 0
        logits, alignment = real(ids, cache)
        logits[:] = -30 if sure else -1
        logits[:, x if first else a] = 0
        logits[:, whisper._end] = -0.01
        return logits, alignment

    whisper = tiny._recognizer.whisper
    real, (x, a) = whisper._decoder.extend, whisper._tokenizer.convert_tokens_to_ids(["x", "a"])
    monkeypatch.setattr(whisper._decoder, "extend", extend)
    [[transcript, finished]] = run(tiny, add(tiny, next(TONES)))
    assert finished.reason == reason
    assert re.fullmatch("xa*" if sure else "xa", transcript.text)


def test_a_transcript_that_is_cut_ends_with_length_also_when_it_is_remembered(folder, tmp_path):
    endless = shutil.copytree(folder, tmp_path / "endless")
    generation = json.loads((endless / "generation_config.json").read_bytes())
    generation["suppress_tokens"].append(generation["eos_token_id"])
    (endless / "generation_config.json").write_text(json.dumps(generation))
    stage, file = entry.load(StageConfig(str(endless))), next(TONES)
    for _ in range(2):
        [[transcript, finished]] = run(stage, add(stage, file))
        assert transcript.text and finished.reason == "length"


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


def test_a_short_recording_passes_a_batch_that_has_begun(folder):
    stage = entry.load(StageConfig(str(folder), max_batch_size=16))
    long = add(stage, media.wav(media.noise(200)))
    stage.step()
    short = add(stage, next(TONES))
    while not short[0].ended:
        stage.step()
    assert not long[0].ended


def test_a_stream_of_short_recordings_starves_no_long_one(tiny):
    long, seeds = add(tiny, media.wav(media.noise(12))), iter(range(1000))
    shorts = []
    while not long[0].ended:
        if sum(not job.ended for job, _ in shorts) < 3:
            shorts.append(add(tiny, media.wav(media.noise(1, next(seeds)))))
        tiny.step()
    assert {sent[-1].reason for sent in run(tiny, long, *shorts)} == {"stop"}


def test_a_short_file_is_decoded_while_long_ones_take_every_thread(tiny, monkeypatch):
    def decode(files, *rest):
        if len(*files.values()) > 10**6:
            assert go_on.wait(60)
        return real(files, *rest)

    real, go_on = audio.decode, Event()
    monkeypatch.setattr(audio, "decode", decode)
    longs = [add(tiny, media.wav(np.zeros(200 * media.RATE, np.int16)), decoded=False) for _ in range(6)]
    short = add(tiny, next(TONES), decoded=False)
    while not short[0].ended:
        tiny.step()
    assert not any(job.ended for job, _ in longs)
    go_on.set()
    assert {sent[-1].reason for sent in run(tiny, short, *longs)} == {"stop"}


@pytest.mark.parametrize("limit", ["max_audio_seconds", "max_total_seconds"])
def test_new_recordings_past_the_limit_together_are_refused_before_any_is_decoded(folder, limit, monkeypatch):
    stage = entry.load(StageConfig(str(folder), limits=InputLimits(**{limit: 5})))
    monkeypatch.delattr(audio, "decode")
    [[failed]] = run(stage, add(stage, *islice(TONES, 3)))
    assert (failed.status, failed.message[:12]) == (413, "with audio 3")


@pytest.mark.parametrize("fault", ["missing", "fp8", "shape"])
def test_a_weight_that_cannot_be_read_stops_the_load(folder, tmp_path, fault):
    spoiled = shutil.copytree(folder, tmp_path / "spoiled")
    spoil(spoiled, "fc1.weight", fault)
    with refused("fc1.weight", fault):
        entry.load(StageConfig(str(spoiled)))


def test_a_default_language_that_the_model_lacks_stops_the_load(folder):
    with pytest.raises(SetupError, match="unknown language 'fr'; known: de, en"):
        entry.load(StageConfig(str(folder), defaults={"language": "fr"}))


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
        return (yield from real(windows))

    real = tiny._recognizer.whisper.encode
    monkeypatch.setattr(tiny._recognizer.whisper, "encode", encode_all)
    good, bad = run(tiny, add(tiny, next(TONES)), add(tiny, media.wav(media.noise(1)[:12_345])))
    assert (good[-1].reason, bad[-1].status) == ("stop", 500)
