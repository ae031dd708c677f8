"""Compares plain text: normalisation for exact match, ANLS, VQA accuracy, and the detection of loops."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

_IDEOGRAPHS = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"  # and kana
_UNSPACED_LETTERS = "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"  # Thai, Lao, Tibetan, Burmese, Khmer, Tai
_UNSPACED = f"[{_IDEOGRAPHS}{_UNSPACED_LETTERS}]"
_CHARACTERS_PER_WORD = {re.compile(f"[{_IDEOGRAPHS}]"): 2, re.compile(f"[{_UNSPACED_LETTERS}]"): 4}
_LETTER, _GREEK = r"[^\W\d_]", "[\u0370-\u03ff\u1f00-\u1fff]"

# NFKC would make x2 of x², and R of the sign for the real numbers.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<font>", "<fraction>", "<circle>")
_SAME_SIGNS = str.maketrans("\u2018\u2019“”„«»「」\u2212。।、،؟", '\'\'"""""""-..,,?')
_MARKED = r"""(?P<mark>\*{1,3}|["'`])(?P<inside>(?:(?!(?P=mark)).)+)(?P=mark)"""
_WRAPPED = re.compile(rf"{_MARKED}|\(?(?P<option>{_LETTER}+)\)")
_QUOTED = re.compile(rf"(?<!\S){_MARKED}(?![^\s.,:;!?])")
_FULL_STOP = re.compile(r"(?<=[^\s.])\.\Z")
_NOTATION = re.compile(
    rf"""[=*^_\\<>|{{}}\[\]\u00d7÷±¬²³¹\u2032\u2070-\u209c\u2190-\u22ff]         # operators, arrows, raised signs
    | \S\s?\+\s?[\w(] | \)\s?[-/(] | [-/]\s?\(                                  # a + b, (a)/(b)
    | (?i:(?!n/a)\b\d*[a-z]\s?[-/]\s?(\d*[a-z]|\d)\b | \b\d\s?[-/]\s?[a-z]\b)   # a-b, x/2
    | ((?<!{_LETTER})[a-zA-Z]|[\d)])! | ![a-zA-Z(]                              # n!, !done
    | [a-zA-Z\d]'*\( | \b[a-zA-Z]'(?!\w) | \(-?([a-zA-Z]|[\d.]+)[,;]            # f(x), y', (1,2)
    | \d\s?(:\s|;\s?)-?\d | \d\.\.                                              # 3 : 4, 0.3...
    | (?<!{_GREEK})(?![\u03bf\u039f\u03b7\u0397ήΉμ]){_GREEK}(?!{_GREEK})        # a Greek letter that is no word
    | \b[a-zA-Z]\s?[;%&]\s?[a-zA-Z]\b | \$[a-zA-Z] | \b\d+[xyzXYZ]\b            # a;b, $x$, 2x
    | \b[a-z]{{2,}}[A-Z] | :: | && | :\n[ \t] | ;\Z | \s--?[a-zA-Z] | \s\.\.\Z  # camelCase, and other code
    """,
    re.VERBOSE,
)
_OPENING_WORD = re.compile(r"\A[A-Z][a-z]+(?=:? [a-zA-Z])")
_PUNCTUATION = re.compile(
    rf"""[!?¡¿;] | ,(?!\d) | (?<!\d), | (?<![.:])[.:]++(?!\S)
    | (?<={_LETTER}{{2}})[.:](?=\d) | (?<={_UNSPACED})[.:]
    | (?<={_LETTER}{{2}})-(?={_LETTER}) | (?<=[^\W_])-(?={_LETTER}{{4}}) | (?<={_LETTER})-(?={_LETTER}{{2}})""",
    re.VERBOSE,
)
# Units that differ from another unit only in case: mW from MW, Gb from GB, nm from Nm.
_UNITS = r"m(?:[abfghjlmnsvwω]|hz|pa|ev|wh|ah|sv)|[kmgt]i?b(?:ps|it)?|[nμ]m|p[afsvw]"
_UNIT = re.compile(rf"((?:(?<=\d)|(?<=\d ))(?:{_UNITS}|[bgmst])\b|\A(?:{_UNITS})(?=/|\Z))", re.IGNORECASE)


def composed(text: str) -> str:
    """Return the text in Unicode's form NFC, in which a letter with an accent has only one encoding."""
    return unicodedata.normalize("NFC", text)


def lower_case(text: str) -> str:
    """Return the text in lower case and in NFC. `casefold` would also change letters, as from "daß" to "dass"."""
    return composed(text.lower())


def normalised(text: str) -> str:
    """Return a form of the text that is equal for answers that count as an exact match.

    In prose only the words count. In a formula or in code, every sign and the case of each letter count too. In
    doubt two answers stay different: a punctuation mark is removed only where prose would have it.
    """
    text = _FULL_STOP.sub("", _plain_characters(text).strip())
    while wrapped := _WRAPPED.fullmatch(text):
        text = _FULL_STOP.sub("", wrapped["inside"] or wrapped["option"])
    prose = _QUOTED.sub(r"\g<inside>", text)
    if _NOTATION.search(prose):
        text = _OPENING_WORD.sub(lambda word: word[0].lower(), text)
        lines = (re.sub(r"(?<=\S)\s+", " ", line.rstrip()) for line in text.splitlines())
        return re.sub(r", (?!\d{3})", ",", "\n".join(filter(None, lines)))
    spaced = " ".join(_PUNCTUATION.sub(" ", prose).split() or text.split())  # keep a text that is only punctuation
    pieces = _UNIT.split(re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", spaced))
    # The pieces at odd positions are units, which keep their case.
    return "".join(piece if position % 2 else lower_case(piece) for position, piece in enumerate(pieces))


def words(text: str) -> list[str]:
    """Split a text at white space. In a script without spaces between words, each character counts as a word."""
    return re.findall(rf"{_UNSPACED}|[^\s{_IDEOGRAPHS}{_UNSPACED_LETTERS}]+", text)


def word_count(text: str) -> float:
    """Return the number of words. For scripts without spaces between words, it is estimated from the characters."""
    return sum(
        max(1, sum(len(script.findall(run)) / length for script, length in _CHARACTERS_PER_WORD.items()))
        for run in text.split()
    )


def _plain_characters(text: str) -> str:
    """Replace typographic variants, such as ligatures and curly quotes, by their plain characters."""
    plain = "".join(map(_plain_character, unicodedata.normalize("NFD", text)))
    return composed(plain).translate(_SAME_SIGNS)


def _plain_character(character: str) -> str:
    """Replace a ligature, a full-width form or the like as NFKC does, unless the difference can carry meaning."""
    form, *codes = unicodedata.decomposition(character).split() or [""]
    # Such as the long s of old prints. The micro sign is the same letter as the Greek mu.
    is_other_letter = form == "<compat>" and len(codes) == 1 and character.isalpha() and character != "\N{MICRO SIGN}"
    if not codes or form in _MEANINGFUL_FORMS or is_other_letter:
        return character
    parts = unicodedata.normalize("NFD", "".join(chr(int(code, 16)) for code in codes))
    return "".join(map(_plain_character, parts))


ANLS_THRESHOLD = 0.5


def similarity(answer: str, reference: str) -> float:
    """Return one minus the edit distance as a share of the longer text. Case and spacing are ignored."""
    return Levenshtein.normalized_similarity(*(" ".join(lower_case(text).split()) for text in (answer, reference)))


def anls(answer: str, reference: str) -> float:
    """Return the normalised Levenshtein similarity, or 0 if it is not above 0.5. DocVQA reports its mean, ANLS."""
    found = similarity(answer, reference)
    return found if found > ANLS_THRESHOLD else 0.0


MIN_ANNOTATORS = 3
_VOTES_FOR_FULL_CREDIT = 3

_VQA_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = {"a", "an", "the"}
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'ll": "how it somebody someone something they what who why you",
    "'re": "there they what why you",
    "'d": "he how it somebody someone something there they where who you",
    "'s": "he how somebody someone that there what when where who why",
    "'clock": "o",
    "'am": "ma",
    "'all": "y",
}
"""The contractions that are the same word with or without an apostrophe: each ending, with the words before it."""
_CONTRACTIONS = [start + ending for ending, starts in _CONTRACTED.items() for start in starts.split()]
_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    **{word.replace("'", ""): word for word in _CONTRACTIONS},
}


def vqa_accuracy(answer: str, annotations: Sequence[str]) -> float:
    """Return the accuracy of the VQA challenge (Antol et al., 2015), for a question with several annotators.

    The answer gets a third for each annotator who agrees, up to 1. This is averaged over leaving out each annotator.
    """
    wanted = _vqa_form(answer)
    agrees = [_vqa_form(annotation) == wanted for annotation in annotations]
    votes = sum(agrees)
    credits = [min(votes - left_out, _VOTES_FOR_FULL_CREDIT) for left_out in agrees]
    return sum(credits) / (_VOTES_FOR_FULL_CREDIT * len(credits))


def _vqa_form(text: str) -> str:
    """Remove case, punctuation and articles, and write numbers up to ten as digits."""
    original = text = " ".join(lower_case(text).split())
    has_digit_groups = re.search(r"\d,\d", original)
    for sign in _VQA_PUNCTUATION:
        is_dropped = has_digit_groups or f"{sign} " in original or f" {sign}" in original
        text = text.replace(sign, "" if is_dropped else " ")
    pieces = re.sub(r"\.(?!\d)", "", text).split()
    return " ".join(_SPELLINGS.get(word, word) for word in pieces if word not in _ARTICLES)


_MIN_LOOP_COPIES = 3
_MIN_LOOP_CHARACTERS = 24


def loops(text: str) -> bool:
    """Tell whether a part of the text is one piece that repeats several times in a row. Spacing is ignored."""
    characters = np.array(list(map(ord, " ".join(text.split()))))
    if len(characters) < _MIN_LOOP_CHARACTERS:
        return False
    for period in range(1, len(characters) // _MIN_LOOP_COPIES + 1):
        # A loop is a long run of characters that each equal the character one period earlier.
        repeats = (characters[period:] == characters[:-period]).tobytes()
        if b"\1" * (max(_MIN_LOOP_COPIES * period, _MIN_LOOP_CHARACTERS) - period) in repeats:
            return True
    return False
