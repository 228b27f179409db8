import json
import random
from urllib.parse import quote_plus

import pytest

from oneflow_face.config.json_file import saved_text
from oneflow_face.config.load import load_settings
from oneflow_face.config.secrets import (
    MONGO_OPTIONS,
    MONGO_PASSWORD,
    mongo_login,
    split_secrets,
    without_passwords,
)
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError

ADDRESS = "mongodb://me:hunter2@db:1/faces?authSource=admin"
PUBLIC = "mongodb://me@db:1/faces?authSource=admin"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv(MONGO_PASSWORD, raising=False)
    monkeypatch.delenv(MONGO_OPTIONS, raising=False)


def test_a_password_in_the_address_is_kept_apart(flat, tmp_path, caplog):
    old = {"format_version": 1, "sacred_mongo_host": ADDRESS}
    (tmp_path / "config.json").write_text(json.dumps(old))
    for settings in (
        load_settings("base", [f"sacred_mongo_host={ADDRESS}"]),
        load_settings(flat(sacred_mongo_host=ADDRESS)),
        load_settings(tmp_path, ["resume=True"]),
        Settings(sacred_mongo_host=ADDRESS).with_nodes(2),
    ):
        assert settings.sacred_mongo_host == PUBLIC
        assert settings.secrets() == {MONGO_PASSWORD: "hunter2"}
        assert "hunter2" not in saved_text(settings) + repr(settings) + caplog.text
        assert not settings.changed(sacred_mongo_host="mongodb://me@other").secrets()
    assert caplog.text.count(MONGO_PASSWORD) == 3
    assert without_passwords(old)["sacred_mongo_host"] == PUBLIC


def test_the_environment_gives_the_password_or_is_asked_for_it(monkeypatch):
    settings = Settings(sacred_mongo_host=PUBLIC)
    with pytest.raises(UserError, match=f"Set {MONGO_PASSWORD}"):
        mongo_login(PUBLIC, settings.secrets())
    monkeypatch.setenv(MONGO_PASSWORD, "a%40+b")
    assert mongo_login(PUBLIC, settings.secrets()) == {"host": PUBLIC, "password": "a%40+b"}
    assert not Settings().secrets()


@pytest.mark.parametrize(
    "address",
    [
        "localhost",
        "[::1]:27017",
        "/tmp/mongo.sock",
        "mongodb://%2Ftmp%2Fmongo.sock",
        "mongodb://a:1,b:2/?replicaSet=x&appName=me@work",
        "mongodb://CN%3Dme@db/?authMechanism=MONGODB-X509",
    ],
)
def test_an_address_with_no_secret_is_used_as_it_is(address):
    assert split_secrets(address) == (address, {})
    assert mongo_login(address, {}) == {"host": address}


@pytest.mark.parametrize(
    "option",
    ["tlsCertificateKeyFilePassword=hunter2", "authMechanismProperties=AWS_SESSION_TOKEN:hunter2"],
)
def test_secret_options_are_kept_apart_too(option):
    address = f"mongodb://db/?tls=true&{option}"
    public, secrets = split_secrets(address)
    assert "hunter2" not in public
    assert split_secrets(public) == (public, {})
    assert mongo_login(public, secrets) == {"host": address}
    with pytest.raises(UserError, match=MONGO_OPTIONS):
        mongo_login(public, {})


def test_any_password_is_parted_as_pymongo_reads_it():
    parser, rng = pytest.importorskip("pymongo.uri_parser"), random.Random(0)
    for _ in range(300):
        password = "x" + "".join(rng.choices("ab1:@/?&=%+ é[],", k=rng.randrange(12)))
        servers = rng.choice(["db", "a:1,b:2/x", "[::1]:5/?appName=a"])
        address = f"mongodb://me:{quote_plus(password)}@{servers}"
        found = {MONGO_PASSWORD: parser.parse_uri(address)["password"]}
        assert split_secrets(address) == (f"mongodb://me@{servers}", found)
        assert split_secrets(f"mongodb://me:{password}@{servers}")[0] == f"mongodb://me@{servers}"


@pytest.mark.parametrize(
    "words",
    [
        [ADDRESS],
        ["base", ADDRESS],
        ["base", "mongodb://me:hunter2=x@db"],
        ["base", f"--sacred_mongo_host:{ADDRESS}"],
        ["base", f"sacred_mongo_hots={ADDRESS}"],
        ["base", "sacred_mongo_port=me:hunter2@db"],
        ["base", "sacred_mongo_password=hunter2"],
        ["base", f"sacred_mongo_host={ADDRESS}", "num_nodes=2"],
    ],
)
def test_no_mistake_quotes_the_password(words):
    with pytest.raises(UserError) as refusal:
        load_settings(words[0], words[1:])
    assert "hunter" not in str(refusal.value)
