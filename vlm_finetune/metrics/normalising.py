"""What of a text counts in exact match: in prose its words, and in a formula or in code every sign and its case."""

import re
import unicodedata

_IDEOGRAPHS = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"  # and kana
_UNSPACED_LETTERS = "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"  # Thai, Lao, Tibetan, Burmese, Khmer, Tai
_UNSPACED = f"[{_IDEOGRAPHS}{_UNSPACED_LETTERS}]"
_CHARACTERS_A_WORD = {re.compile(f"[{_IDEOGRAPHS}]"): 2, re.compile(f"[{_UNSPACED_LETTERS}]"): 4}
_LETTER, _GREEK = r"[^\W\d_]", "[\u0370-\u03ff\u1f00-\u1fff]"

# NFKC would make x2 of x², and R of the sign for the real numbers.
_TELLING_FORMS = ("<super>", "<sub>", "<font>", "<fraction>", "<circle>")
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
# Those whose case tells them from another: mW from MW, Gb from GB, nm from Nm.
_UNITS = r"m(?:[abfghjlmnsvwω]|hz|pa|ev|wh|ah|sv)|[kmgt]i?b(?:ps|it)?|[nμ]m|p[afsvw]"
_UNIT = re.compile(rf"((?:(?<=\d)|(?<=\d ))(?:{_UNITS}|[bgmst])\b|\A(?:{_UNITS})(?=/|\Z))", re.IGNORECASE)


def composed(text: str) -> str:
    """Return the text in Unicode's form NFC, in which a letter with an accent has only one encoding."""
    return unicodedata.normalize("NFC", text)


def lower_case(text: str) -> str:
    """Return the text in lower case and in NFC. `casefold` would also change letters, as from "daß" to "dass"."""
    return composed(text.lower())


def normalised(text: str) -> str:
    """Equal for answers that count as the same. In doubt they do not: a sign goes only where prose would have it."""
    text = _FULL_STOP.sub("", _plain_characters(text).strip())
    while wrapped := _WRAPPED.fullmatch(text):
        text = _FULL_STOP.sub("", wrapped["inside"] or wrapped["option"])
    prose = _QUOTED.sub(r"\g<inside>", text)
    if _NOTATION.search(prose):
        text = _OPENING_WORD.sub(lambda word: word[0].lower(), text)
        lines = (re.sub(r"(?<=\S)\s+", " ", line.rstrip()) for line in text.splitlines())
        return re.sub(r", (?!\d{3})", ",", "\n".join(filter(None, lines)))
    words = " ".join(_PUNCTUATION.sub(" ", prose).split() or text.split())  # mere punctuation keeps itself
    pieces = _UNIT.split(re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", words))
    return "".join(piece if place % 2 else lower_case(piece) for place, piece in enumerate(pieces))


def word_count(text: str) -> float:
    """Estimated from the characters, in scripts that put no spaces between words."""
    return sum(
        max(1, sum(len(script.findall(run)) / length for script, length in _CHARACTERS_A_WORD.items()))
        for run in text.split()
    )


def _plain_characters(text: str) -> str:
    plain = "".join(map(_plain_character, unicodedata.normalize("NFD", text)))
    return composed(plain).translate(_SAME_SIGNS)


def _plain_character(character: str) -> str:
    """Replace a ligature, a full-width form or the like as NFKC does, unless the difference can carry meaning."""
    form, *codes = unicodedata.decomposition(character).split() or [""]
    # Such as the long s of old prints. The micro sign is the same letter as the Greek mu.
    is_other_letter = form == "<compat>" and len(codes) == 1 and character.isalpha() and character != "\N{MICRO SIGN}"
    if not codes or form in _TELLING_FORMS or is_other_letter:
        return character
    parts = unicodedata.normalize("NFD", "".join(chr(int(code, 16)) for code in codes))
    return "".join(map(_plain_character, parts))
