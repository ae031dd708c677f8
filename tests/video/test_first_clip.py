"""A `Predictor` does not take a fast path on clips that was compared only on images."""

import vlm_finetune as vf
from tests.support.clips import write_clip
from vlm_finetune.runs import answerer


def test_the_start_up_comparison_is_repeated_once_at_the_first_clip(model_of, tmp_path, monkeypatch):
    had_clips, compare = [], answerer.speed_up

    def noted(network, *more):
        had_clips.append(network.encoder.meets_clips)
        compare(network, *more)

    monkeypatch.setattr(answerer, "speed_up", noted)
    predictor = vf.Predictor(model_of("qwen2_5_vl"), max_new_tokens=1)
    predictor.predict([{"question": "one"}])
    clip = write_clip(tmp_path / "a.mp4")
    predictor("one", video=clip)
    assert had_clips == [False, True]
    predictor.predict([{"question": "one", "video": str(clip)}])
    assert had_clips == [False, True]
