import json

from benchmarks import decisions


def written(path, answers):
    path.write_text(json.dumps({"answers": answers}))
    return str(path)


def test_a_field_is_judged_by_its_own_confidence_and_by_the_whole_answers(tmp_path, capsys):
    cases = [(0.9, 0.1, 1), (0.8, 0.3, 1), (0.2, 0.2, 0)]
    rows = [
        {"field_confidence": {"a": own}, "confidence": whole, "scores": {"field:a": ok}} for own, whole, ok in cases
    ]
    decisions.main(["fields", written(tmp_path / "a.json", rows)])
    assert "| a | 2 of 3 | 1.00 | 0.50 |" in capsys.readouterr().out


def test_a_temperature_corrects_a_model_that_is_too_sure(tmp_path, capsys):
    rows = [{"probabilities": {"a": 0.9, "b": 0.1}, "tuned": "a", "reference": right} for right in "aaab"]
    decisions.main(["temperature", *[written(tmp_path / "a.json", rows)] * 2])
    plain, fitted = capsys.readouterr().out.splitlines()
    assert "15.0%" in plain and fitted.endswith("of 1.99, the calibration error of 4 test rows is 0.1%.")
