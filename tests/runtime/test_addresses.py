import pytest

from fire_train.runtime.addresses import anonymous, without_secrets


@pytest.mark.parametrize(
    ("address", "saved", "shared"),
    [
        ("https://host/set-{0..9}.tar", "https://host/set-{0..9}.tar", "set-{0..9}.tar"),
        ("https://me:p@ss@host/a.tar?key=a/b c", "https://***@host/a.tar?***", "a.tar"),
        ("hf://datasets/me/set@v1/a.tar", "hf://datasets/me/set@v1/a.tar", "a.tar"),
        (
            "pipe:curl -s https://host/a-{0..9}.tar -H 'Authorization:Bearer KEY'",
            "pipe:*** a-{0..9}.tar",
            "a-{0..9}.tar",
        ),
        ("pipe:KEY=1 ./fetch", "pipe:***", "a stream"),
        ("/photos/what? #2.png", "/photos/what? #2.png", "what? #2.png"),
        (r"C:\Users\me\a.png", r"C:\Users\me\a.png", "a.png"),
        ("div2k", "div2k", "div2k"),
    ],
)
def test_what_is_saved_and_what_is_shared(address, saved, shared):
    values = {"steps": 3, "group": {"data": [address]}}
    assert without_secrets(values) == {"steps": 3, "group": {"data": [saved]}}
    assert anonymous(values) == {"steps": 3, "group": {"data": [shared]}}
