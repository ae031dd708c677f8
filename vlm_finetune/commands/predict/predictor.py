"""Defines the `Predictor` class, which loads a saved run once and then answers questions or whole datasets."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from vlm_finetune.commands.evaluate.choices import choices_of
from vlm_finetune.commands.predict.devices import on_devices
from vlm_finetune.commands.predict.output_file import CUT, SUFFIXES, PredictionFile, prediction_job
from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.run_flags import PREDICTING, WEIGHTS, as_path
from vlm_finetune.data.index.image_finder import MediaFinder, save_embedded
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.layouts import asking_about
from vlm_finetune.data.layouts.calls import read_tools
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.videos import videos_in
from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.media.pages import inspect_pages, without_fragment
from vlm_finetune.data.media.videos import is_video_name
from vlm_finetune.data.row import BadRow, Generation, MediaFile, Row
from vlm_finetune.data.sources import Record
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.data.sources.python_values import image_content
from vlm_finetune.engine.generation.answerer import ROWS_PER_SLOT, RowBatch, answer_batches
from vlm_finetune.metrics.tool_calls import calls_text
from vlm_finetune.runs.answerer import RunAnswerer, sampling_of
from vlm_finetune.runs.endpoint import Endpoint, open_models
from vlm_finetune.runs.endpoint_answerer import EndpointAnswerer
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.terminal import ProgressBar, counted, say, track, warn

AnyImage = str | PathLike[str] | bytes | Image.Image
RecordAndRow = tuple[Record, Row]


class Answer(str):
    """Contains the text of an answer. It is a `str` with a few more attributes."""

    row: int
    """The position of its row among those given to `predict`, from 0. Skipped rows are counted too."""
    confidence: float
    """The probability that the model writes exactly this answer and then stops.

    A server gives it only with `confidence=True`, and it is NaN otherwise.
    """
    cut: bool
    """True if the answer is incomplete, because it reached the token limit."""
    calls: list[dict[str, Any]]
    """The `name` and `arguments` of each tool call. Where there are any, the text is their JSON."""
    probabilities: dict[str, float] | None
    """With `choices`: the probability of each choice, by its text. `confidence` is then the highest of them."""
    field_confidence: dict[str, float] | None
    """With `confidence=True`, for a JSON object: the probability of each field's value, by its dotted name."""


class Predictor:
    """Loads a saved run once, and answers questions with it. Use it from one thread at a time.

    Decoding is greedy, and the model gets the same tokens and pixels as in training.

    Args:
        run: What `train` returned, a run folder, the folder of an adapter or a model, a Hub id, or a server's URL.
        checkpoint: A kept checkpoint's step, or "best". By default the run's result.
        lazy: Load the weights at the first question that passes its checks, and not now.
        verbose: Show the libraries' own logs and warnings.
        **flags: Any other flag of the `predict` command, such as `max_new_tokens=32` or `question_column="q"`.

    Raises:
        UserError: Here and in each method, where an argument or a row is wrong. The message names the fix.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        *,
        checkpoint: int | str | None = None,
        lazy: bool = False,
        verbose: bool = False,
        **flags: Any,
    ) -> None:
        self._verbose = verbose
        with isolated(verbose):
            (saved,) = open_models([run], flags | {"checkpoint": checkpoint}, WEIGHTS + PREDICTING)
            self._run = saved
            self._answerer = EndpointAnswerer(saved) if isinstance(saved, Endpoint) else RunAnswerer(saved)
            self._sampling = replace(sampling_of(saved), choices=choices_of([saved]))
            if not lazy and isinstance(self._answerer, RunAnswerer):
                _ = self._answerer.network
        # This setting is not taken from the run, so that no row goes without an answer unless the user allows it.
        saved.settings.data.skip_bad_rows = saved.flags.get("skip_bad_rows", False)

    def __call__(
        self,
        question: str | None = None,
        image: AnyImage | Sequence[AnyImage] | None = None,
        *,
        video: AnyImage | Sequence[AnyImage] | None = None,
    ) -> Answer:
        """Return the answer to one question.

        Args:
            question: By default the run's `prompt`.
            image: A path, a file's bytes or a PIL image; a list of them; or None. A PDF or a TIFF stands for all
                its pages, and `report.pdf#page=2` for that one.
            video: A path or a file's bytes; a list of them; or one clip's frames, as a folder or a list of images.
        """
        data = self._run.settings.data
        if question is None:
            question = data.prompt
        if question is None:
            raise UserError("The run has no instruction of its own. Pass --prompt with the question.")
        if not isinstance(question, str):
            raise UserError(f"The question must be text, not {type(question).__name__}. The image comes second.")
        with isolated(self._verbose), TemporaryDirectory() as folder:
            try:
                files = [file for item in _as_list(image) for file in _image_files(item, Path(folder), data)]
                files += _clips(video, Path(folder), data)
                row = Row("--image", (asking_about(files, question, data.prompt_first),)).with_system(data.system)
                row = row.with_suffix(data.suffix).with_tools(read_tools(data.tools, "--tools"))
                self._check(row)
            except BadRow as problem:
                raise UserError(f"Cannot answer the question: {problem}") from problem
            self._answerer.images_to_store = ()
            if self._sampling.choices and isinstance(self._answerer, RunAnswerer):
                self._answerer.speed_up()  # or the image would be computed again for each choice
            (answer,) = self._answerer.answer([row], self._sampling)
            self._answerer.finish()
        self._warn_of_cuts(not answer.finished, "It is incomplete.")
        return _as_answer(answer, row=0)

    def predict(self, rows: Any) -> list[Answer]:
        """Answer a dataset's rows, in order.

        A blank row gets no answer, nor does a bad one with `skip_bad_rows`. An answer belongs to `rows[answer.row]`.

        Args:
            rows: A path, a Hub id, a Dataset, a DataFrame or a list of dicts, in any layout that training reads.
        """
        with isolated(self._verbose):
            read = self._reader(as_dataset(rows, self._run.settings.fast.cache_dir))
            positions: list[int] = []
            entries = list(track(read(on_row=positions.append), "Reading rows"))
            total, recurring = _survey(entries)
            batches = self._answer(entries, 0, total, recurring, "Each incomplete answer has `cut` set to True.")
            answers = [answer for _, batch in batches for answer in batch]
            self._answerer.finish()
            return [_as_answer(answer, position) for answer, position in zip(answers, positions, strict=True)]

    def predict_to_file(self, rows: Any, output: str | PathLike[str]) -> int:
        """Write each row with its `prediction` and `prediction_cut` added, and return how many there are.

        Args:
            rows: As for `predict`.
            output: A .jsonl, .csv or .parquet file. One that the same model began on the same rows is continued.
        """
        path, dataset = as_path(output, "--output"), as_dataset(rows, self._run.settings.fast.cache_dir)
        if path.suffix.lower() not in SUFFIXES:
            raise UserError(f"--output {path} must end in .jsonl, .csv or .parquet.")
        if path.resolve() == Path(dataset).expanduser().resolve():
            raise UserError(f"--output {path} is the dataset itself. Choose another.")
        job = partial(prediction_job, self._answerer, self._sampling, self._run.settings.evaluation.confidence)
        with isolated(self._verbose), PredictionFile.opened(path, job()) as file:
            read = self._reader(dataset)  # all bad rows are named before the first is answered
            total, recurring = _survey(track(read(), "Reading rows"), file.check_next)
            done = file.continue_after()
            if done:
                say(f"{path} already has {done:,} of the {counted(total, 'row')}, which are kept.")
            if done < total:
                cut_hint = f"The column {CUT} marks each incomplete answer."
                with closing(self._answer(read(), done, total, recurring, cut_hint)) as batches:
                    for batch, answers in batches:
                        file.append(batch, answers)
                        self._answerer.finish()
        return total

    def _check(self, row: Row) -> None:
        """Raise `BadRow` if this row cannot be answered."""
        self._answerer.check(row)
        if self._sampling.choices:
            self._sampling.choices.of(row)

    def _reader(self, dataset: str) -> Callable[..., Iterator[RecordAndRow]]:
        """Return a function that reads and checks the dataset's rows, from the start at each call."""
        run, name = self._run, self._run.name_of(dataset)
        split, settings = run.flags.get("split"), run.settings_for(name)
        expects_images = not isinstance(run, Endpoint) and run.spec.reads_images
        is_paid = isinstance(run, Endpoint)  # a damaged image must then be found before the first request
        return partial(
            read_rows, name, split, settings, check=self._check, decode=is_paid, expects_images=expects_images
        )

    def _answer(
        self, entries: Iterable[RecordAndRow], done: int, total: int, recurring: set[str], cut_hint: str
    ) -> Generator[tuple[list[RecordAndRow], list[Generation]], None, None]:
        """Yield the rows with their answers, a batch at a time and in order. The first `done` rows are skipped.

        `recurring` has the digests of the images whose features are worth storing. `cut_hint` tells the user how to
        find the answers that were cut.
        """
        settings = self._run.settings
        devices = min(settings.trainer.devices, max(total - done, 1))
        batch_rows = settings.evaluation.batch_size * ROWS_PER_SLOT * devices
        remaining = islice(enumerate(entries), done, None)
        unanswered: dict[int, RecordAndRow] = {}

        def batches() -> Iterator[RowBatch]:
            while batch := dict(islice(remaining, batch_rows)):
                unanswered.update(batch)
                yield RowBatch({position: row for position, (_, row) in batch.items()})

        self._answerer.images_to_store = None if settings.fast.cache_dir else recurring
        cut = 0
        first = self._answerer
        with (
            on_devices(first, devices, self._verbose)
            if isinstance(first, RunAnswerer)
            else nullcontext(first) as answerer
        ):
            bar = ProgressBar("Answering", total, done)
            for (answered,) in answer_batches([answerer], batches(), self._sampling, bar):
                answers = list(answered.answers.values())
                yield [unanswered.pop(position) for position in answered.answers], answers
                cut += sum(not answer.finished for answer in answers)
        self._warn_of_cuts(cut, cut_hint)

    def _warn_of_cuts(self, answers: int, hint: str) -> None:
        """Warn that this many answers reached the token limit, unless the number is 0."""
        if answers:
            advice = f"Raise --max-new-tokens, now {self._sampling.max_new_tokens}."
            warn(f"{counted(answers, 'answer')} had not ended at the token limit. {hint} {advice}")


def _as_answer(generation: Generation, row: int) -> Answer:
    """Convert a generation to the `Answer` that users get. `row` is the position of its row."""
    answer = Answer(calls_text(generation.calls) if generation.calls else generation.text)
    answer.calls = [call.as_json() for call in generation.calls or ()]
    answer.row, answer.confidence, answer.cut = row, generation.confidence, not generation.finished
    answer.probabilities, answer.field_confidence = generation.probabilities, generation.field_confidence
    return answer


def _survey(
    entries: Iterable[RecordAndRow], on_row_read: Callable[[Record, Row], None] | None = None
) -> tuple[int, set[str]]:
    """Count the rows, and return that number with the digests of the images that appear more than once."""
    total, seen, recurring = 0, set[str](), set[str]()
    for record, row in entries:
        if on_row_read:
            on_row_read(record, row)
        total += 1
        for image in row.images:
            if image.digest in seen:
                recurring.add(image.digest)
            seen.add(image.digest)
    return total, recurring


def _as_list(given: Any) -> list[Any]:
    """Return the items of an argument that may be one item, several items or None."""
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]


def _clips(video: Any, folder: Path, settings: DataSettings) -> list[MediaFile]:
    """Return the clips of the `video` argument. A clip that is in memory is written to `folder`."""

    def source(item: Any) -> str | bytes:
        if not isinstance(item, str | PathLike | bytes | Image.Image):
            raise UserError(f"A video is a path, a file's bytes or a list of frames, not {type(item).__name__}.")
        if isinstance(item, Image.Image):
            return image_content(item)
        return item if isinstance(item, bytes) else fspath(item)

    cell = [source(item) for item in _as_list(video)]
    finder = MediaFinder(settings, folder, decodes=True)
    return [finder.find_video(clip, Path.cwd()) for clip in videos_in(Cells({"videos": cell}, settings), "videos")]


def _image_files(image: Any, folder: Path, settings: DataSettings) -> tuple[MediaFile, ...]:
    """Return the pages of one image or document, after checking that they can be decoded.

    An image that is in memory is written to `folder`.
    """
    if isinstance(image, Image.Image):
        try:
            image = image_content(image)
        except (OSError, ValueError) as error:
            raise BadRow(f"its image cannot be read: {first_line(error)}") from error
    if isinstance(image, bytes):
        image = save_embedded(image, folder)
    if not isinstance(image, str | PathLike):
        raise UserError(f"An image is a path, a file's bytes or a PIL image, not {type(image).__name__}.")
    name, page = without_fragment(fspath(image))
    path = Path(str(name)).expanduser()
    if not path.is_file():
        problem = "is a folder. Pass it as --dataset." if path.is_dir() else "does not exist."
        raise UserError(f"--image {image} {problem}")
    if is_video_name(path.name):
        raise UserError(f"--image {image} is a video. Pass it as --video.")
    files = inspect_pages(path, page or settings.page, settings.max_pages)
    for file in files:
        load_image(file)
    return files
