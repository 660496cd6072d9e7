import pytest

from vtgfast.data import read_queries

LEGACY = {
    "big5": "一個人打開門",
    "gbk": "一个人打开门",
    "shift_jis": "男性がドアを開ける",
    "euc_kr": "남자가 문을 연다",
    "cp1250": "Mężczyzna śpi",
    "cp1251": "человек открывает дверь",
    "cp1252": "Ein Mann öffnet die Tür",
    "cp1254": "kapıyı açıyor",  # noqa: RUF001
}


def sentence_in(folder, sentence, encoding):
    (folder / "labels.csv").write_bytes(f"video,start,end,query\na.mp4,1,2,{sentence}\n".encode(encoding))
    return read_queries(folder / "labels.csv")[0].text


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_read_and_named_once(tmp_path, caplog, encoding):
    for _ in range(2):
        assert sentence_in(tmp_path, LEGACY[encoding], encoding) == LEGACY[encoding]
    (warning,) = caplog.messages
    named = warning.partition("labels.csv is not Unicode, and was read as ")[2].partition(";")[0]
    assert LEGACY[encoding].encode(encoding).decode(named) == LEGACY[encoding]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "sentence", [*LEGACY.values(), "a +ZeVnLIqe- b", "~{<:Ky2~} x", "a \x1b[31m \x01 red"]
)
def test_unicode_is_read_with_no_warning(tmp_path, caplog, sentence, encoding):
    assert sentence_in(tmp_path, sentence, encoding) == sentence
    assert not caplog.messages


def test_the_only_accent_may_come_late(tmp_path):
    rows = "".join(f"a.mp4,1,2,a person opens door {index}\n" for index in range(10_000))
    (tmp_path / "labels.csv").write_text(f"video,start,end,query\n{rows}a.mp4,1,2,a café opens\n", "cp1252")
    assert read_queries(tmp_path / "labels.csv")[-1].text == "a café opens"


@pytest.mark.parametrize("word", ["it\u2019s", "\u201chello\u201d", "£5", "5 €", "90°", "café", "jalapeño"])
def test_one_sign_in_english_is_windows_1252(tmp_path, word):
    assert (
        sentence_in(tmp_path, f"the person says {word} and leaves", "cp1252")
        == f"the person says {word} and leaves"
    )


def test_an_encoding_that_is_not_told_apart_is_warned_of(tmp_path, caplog):
    sentence_in(tmp_path, "a café opens", "mac_roman")
    assert "was read as Windows-1252; if its letters look wrong" in caplog.text
