"""The page's short forms of long names."""

import pytest

from brstack.outputs.html.short_names import brief_name, last_word, short_names

PAD = "std::basic_string<char, std::char_traits<char>, std::allocator<char> >"


@pytest.mark.parametrize(
    "name, short, word",
    [
        ("std::vector<int>::size", "std::vector<int>::size", "size"),
        (f"std::vector<{PAD} >::emplace<int>", "std::vector<…>::emplace<…>", "emplace"),
        (f"std::operator<< <{PAD} >", "std::operator<< <…>", "operator<< "),
        (f"ptr<{PAD} >::operator->", "ptr<…>::operator->", "operator->"),
        (f"f({PAD})::{{lambda()#1}}::operator()", "f(…)::{lambda()#1}::operator()", "operator()"),
        (f"<Vec<{PAD}> as Drop>::drop", "<Vec<…> as Drop>::drop", "drop"),
    ],
)
def test_a_name_keeps_its_class_and_method(name, short, word):
    assert (short_names([name])[name], last_word(name)) == (short, word)


def test_names_keep_just_the_arguments_that_tell_them_apart():
    arguments = ["int, char", "int, long", "a::bool, char"]
    short = short_names(f"map<{PAD}, {each}, {PAD} >::at" for each in arguments)
    expected = ["map<…int…char…>::at", "map<…int…long…>::at", "map<…bool…>::at"]
    assert list(short.values()) == expected
    assert brief_name(expected[0], "at") == "…at<…int…char…>"
