"""Secrets reach the code that needs them, and nothing that is printed or stored."""

import json
import shutil
import stat
import sys
from ast import literal_eval
from pathlib import Path
from unittest.mock import patch
from zlib import crc32

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.base import secrets
from runner.base.secrets import hide, redact, reveal
from runner.hydra_app.secrets import hide_words

from needs_secrets import API_KEY, PASSWORD, TOKEN, URL
from support import at, toy
from wandb_file import read_runs

THREE_WAYS = ("data.token=${oc.env:MY_TOKEN}", f"data.url={URL}", f"data.api_key={API_KEY}")
DATA = ("data._target_=needs_secrets.data", *THREE_WAYS)
NET = "model._target_=needs_secrets.net"


@pytest.fixture
def typed(cli, monkeypatch):
    """Call the command as a new process would: it knows no secrets, and has its `sys.argv`."""
    monkeypatch.setenv("MY_TOKEN", TOKEN)

    def call(*words, status=0):
        secrets.known.clear()
        monkeypatch.setattr(sys, "argv", ["runner", *map(str, words)])
        result = cli(*words)
        assert result.status == status, result.err[-1500:]
        call.printed += result.out + result.err
        return result

    call.printed = ""
    return call


def assert_no_leak(folder, printed, *more):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    private = Path(folder, ".secrets.json")
    for secret in (TOKEN, PASSWORD, API_KEY, *more):
        assert [path for path in files if secret.encode() in path.read_bytes()] in ([], [private])
        assert secret not in printed
    assert [path for path in files if path.name == private.name] == [private]
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert TOKEN not in private.read_text()


def model_got():
    return literal_eval(Path("given.log").read_text())


def test_a_run_leaks_nothing_and_resumes_with_a_renewed_token(typed, interrupt, monkeypatch):
    words = toy(*DATA, "logger=wandb", "hydra.output_subdir=.hydra")
    typed(*toy(*DATA), "hydra.run.dir=unbroken")
    interrupt(2)
    typed(*words, "hydra.run.dir=run", status=130)
    monkeypatch.delenv("MY_TOKEN")
    assert "export MY_TOKEN" in typed("resume", "run", status=2).err
    monkeypatch.setenv("MY_TOKEN", "hf_renewed2token")
    typed("resume", "run")
    assert at("run").record == at("unbroken").record
    assert_no_leak("run", typed.printed, "hf_renewed2token")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert stored["token"] == "${oc.env:MY_TOKEN}"
    assert stored["url"].endswith("@localhost/db")
    assert read_runs(Path("run"))[0].config["data"] == stored


@pytest.mark.figures
def test_a_sweep_leaks_nothing_and_resumes(typed, interrupt):
    words = toy(*DATA, NET, "model.password=first1pw,second2pw", "logger=wandb", "sweep.workers=1")
    interrupt(2)
    typed("-m", *words, "hydra.sweep.dir=sweep", "sweep.report=false", status=130)
    typed("resume", "sweep", "sweep.report=true")
    assert [run.summary["status"] for run in at("sweep").runs] == ["completed"] * 2
    assert model_got() == {"password": "second2pw"}
    assert Path("sweep/report.html").exists()
    assert_no_leak("sweep", typed.printed, "first1pw", "second2pw")


SCRIPT = """
import math, os, pathlib, sys
lr, seed, scheduler, *rest = sys.argv[1:]
print("arguments:", sys.argv, "inherited:", os.environ["OTHER_API_KEY"], *rest[1::2])
pathlib.Path("given.log").write_text(repr(rest))
if scheduler == "b" and os.path.exists("deny"):
    raise PermissionError(f"refused {rest[1::2]}")
print("val_loss", (math.log10(float(lr)) + 2) ** 2 + int(seed) % 7 / 100 + (scheduler == "b"))
"""
GIVEN = ("--a", "{login}", "--db", URL, "--hf_token", API_KEY, "--password", "val_loss")


def test_a_study_of_a_command_leaks_nothing_and_resumes(typed, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "inherited5key")
    Path("train.py").write_text(SCRIPT)
    Path("deny").touch()
    keys = ("scheduler=a,b", "login=${oc.env:MY_TOKEN}", "study.max_runs=6", "hydra.sweep.dir=s")
    command = (sys.executable, "-S", "train.py", "{lr}", "{seed}", "{scheduler}", *GIVEN)
    assert "PermissionError" in typed("study", *keys, "--", *command, status=1).err
    assert_no_leak("s", typed.printed, "inherited5key")
    Path("deny").unlink()
    Path("given.log").unlink()
    typed("resume", "s")
    assert model_got() == ["--a", TOKEN, *GIVEN[2:]]
    assert json.loads(Path("s/study.json").read_text())["recommended"] == "a"
    assert "arguments:" in Path("s/0/output.log").read_text()
    assert_no_leak("s", typed.printed, "inherited5key")


# Each variable's value, and the part of it that a script prints.
INHERITED = {
    "DATABASE_URL": ("postgres://ann:made7up7pw@localhost/db", "made7up7pw"),
    "HUB_TOKEN": ("read4from4a4file\n", "read4from4a4file"),
    "SIGNING_PRIVATE_KEY": ("BEGIN\nfirst1line1of1it\nsecond2line2of2it", "second2line2of2it"),
    "AWS_SECRET_ACCESS_KEY": ("/begins5like5a5path",) * 2,
    "DB_PASSWORD": ("sesame",) * 2,
}


def test_a_secret_that_a_script_prints_in_part_or_in_colour_is_masked(typed, monkeypatch):
    for variable, (value, _) in INHERITED.items():
        monkeypatch.setenv(variable, value)
    parts = [part for _, part in INHERITED.values()]
    Path("train.py").write_text(
        "import sys\nprint(f'\\x1b[32m{sys.argv[3]}\\x1b[0m', sys.argv[5])\n"
        f"sys.exit('refused ' + ' '.join({parts}))"
    )
    command = (sys.executable, "-S", "train.py", "{lr}", "--password", "swordfish", "--pwd", "4711")
    result = typed("study", "hydra.sweep.dir=s", "--", *command, status=1)
    shown = result.err + Path("s/0/output.log").read_text()
    assert shown.count("refused ") == 2
    assert [secret for secret in (*parts, "swordfish", " 4711") if secret in shown] == []
    assert_no_leak("s", typed.printed, *parts, "swordfish")


def test_a_study_of_our_trainer_leaks_nothing_and_resumes(typed, interrupt):
    words = toy(*DATA, "scheduler=cosine,linear", "study.max_runs=4", "sweep.workers=1")
    interrupt(2)
    typed("study", *words, "hydra.sweep.dir=s", status=130)
    typed("resume", "s")
    assert_no_leak("s", typed.printed)


def test_a_function_gets_its_secrets_and_its_study_keeps_none(capfd):
    def train(params):
        if params["lr"] > 1:
            raise PermissionError(params["api_key"])
        return params["lr"] + (params["api_key"] != API_KEY)

    study = runner.run_study(
        f"api_key={API_KEY}", "study.max_runs=8", "study.report=false", train=train
    )
    assert study["entries"][0]["mean"] < 1
    stored = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert API_KEY.encode() not in b"".join(stored) + "".join(capfd.readouterr()).encode()


def test_an_error_leaks_nothing(typed):
    result = typed(*toy(*DATA, "data.complain=true"), status=1)
    assert "PermissionError: postgres://ann:" in result.err
    Path("deny").touch()
    keys = [word.replace("data.", "model.") for word in THREE_WAYS]
    typed(*toy(NET, *keys, "model.complain_if=deny"), "hydra.run.dir=run", status=1)
    assert "refused" in at("run").summary["error"]
    for mistake in (f"trainer.api_key={API_KEY}", f"data.url=[{URL}", f"--api-key={API_KEY}"):
        typed(*toy(mistake), status=2)
    typed("--cfg", "job", "--resolve", *toy(*DATA))
    assert_no_leak("run", typed.printed)


def test_secrets_in_a_preset_are_hidden_wherever_they_are_used(typed):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        f"db: {{password: {PASSWORD}}}\nlogin: ${{oc.env:MY_TOKEN}}\n"
        "model:\n  dsn: host/${db.password}\n  header: X ${login}\n"
        f"  headers: {{Authorization: Bearer {API_KEY}}}\n"
    )
    typed(*toy(NET, "+experiment=mine", "hydra.output_subdir=.hydra"), "hydra.run.dir=run")
    headers = {"Authorization": f"Bearer {API_KEY}"}
    assert model_got() == {"dsn": f"host/{PASSWORD}", "header": f"X {TOKEN}", "headers": headers}
    assert_no_leak("run", typed.printed)


@pytest.mark.parametrize("secret", ["1", "a", "completed", "one_cycle", "val/loss", "it's, {odd"])
def test_a_short_or_common_secret_changes_no_other_text(typed, secret):
    value = "'" + secret.replace("'", "\\'") + "'"
    words = toy(NET, "data.val=3")
    plain = typed(*words, "hydra.run.dir=a").out
    hidden = typed(*words, f"model.password={value}", "hydra.run.dir=b").out
    assert model_got() == {"password": secret}
    assert hidden.splitlines()[-3:-1] == plain.splitlines()[-3:-1]
    config, other = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in "ba")
    assert config["model"].pop("password").startswith("REDACTED-")
    assert config == other
    assert at("b").summary["metrics"] == at("a").summary["metrics"]


def test_hiding_keeps_runs_the_same_or_different(typed, monkeypatch, interrupt):
    words = (*toy(NET, "model.kind=${oc.env:KIND}", "seed=${oc.env:SEED}"), "model.password=a")
    monkeypatch.setenv("SEED", "3")
    for kind in ("wide", "deep"):
        monkeypatch.setenv("KIND", kind)
        typed(*words, f"hydra.run.dir=runs/{kind}")
    assert "nothing to train" in typed(*words, "hydra.run.dir=runs/deep").out
    assert "nothing to train" in typed(*words, "model.kind=deep", "hydra.run.dir=runs/deep").out
    assert "model.kind" in typed(*words, "hydra.run.dir=runs/wide", status=2).err
    assert "password" in typed(*words, "model.password=b", "hydra.run.dir=runs/deep", status=2).err
    assert "KIND, which has changed" in typed("resume", "runs/wide", status=2).err
    monkeypatch.delenv("KIND")
    monkeypatch.delenv("SEED")
    typed("compare", "runs", "--out", "out")
    assert len(at("out").comparison["rankings"]) == 2
    assert at("out").comparison["excluded"] == []


def test_a_lost_secret_can_be_given_again(typed, interrupt):
    interrupt(2)
    typed(*toy(NET, "model.password=123456"), "hydra.run.dir=run", status=130)
    shutil.copytree("run", "sent", ignore=shutil.ignore_patterns(".secrets.json"))
    assert "stands for a secret" in typed("resume", "sent", status=2).err
    typed("resume", "sent", "model.password=123456")
    assert model_got() == {"password": 123456}


def test_the_keys_of_imported_runs_are_hidden(typed):
    rows = [f"s3://me:{PASSWORD}@{b},{s},0.1,0.{s + 1}" for b in "ab" for s in range(2)]
    Path("runs.csv").write_text("\n".join(["source,seed,lr,val_loss", *rows]))
    typed("compare", "runs.csv", "--entry", "source", "--out", "out")
    assert len(at("out").entries) == 2
    assert PASSWORD not in typed.printed + json.dumps(at("out").comparison)


HIDDEN = [
    *("data.token=SEC", "+a.HF_TOKEN=SEC", "a.apiKey=SEC", "a.db_pass=SEC,SEC2", "a.pwd='SEC x'"),
    *("a={b:{client_secret:SEC}}", "a.credentials={user:me,pin:SEC}", "a.auth=[me,SEC]"),
    *("a=https://me:SEC@h/x", "a='ftp://me:p@SEC@h'", "a='https://me:x/SEC@h'"),
    *("a='https://h/x?v=1&access_token=SEC&w=2'", "a=https://SECSEC@github.com/a/b"),
    *("a.service_key=SECSEC", "a.token=${oc.env:UNSET,SEC}", "a=[--password,SEC]", "--token SEC"),
    *("-- x --hf_token SEC", "-- x --api-key=SEC", "-- env WANDB_API_KEY=SEC x"),
    *("-- x +data.token=SEC", "-- x --url=redis://:SEC@h", "-- x -H|Authorization: Bearer SEC"),
    *("-- sh -c|TOKEN=SEC x --lr {lr}", "-- sh -c|x --token 'SEC' {lr}", '-- x|{"token": "SEC"}'),
]
LEFT_ALONE = [
    *("max_tokens=5", "data.tokenizer=bert", "a.pad_token=pad", "a.token=50256", "a.key=image"),
    *("a.use_auth_token=true", "a.token_file=t.txt", "a.label_key=species", "a.author=me"),
    *("a=https://h:8080/x@v1", "a=ssh://git@h/x", "a.token=${oc.env:T}", "a=${secret:name}"),
    *("study.score='per token: (.*)'", "-- x --token {token} --use_auth_token --lr {lr}"),
    *("-- x --max_tokens 100 --tokenizer gpt2 --bypass all", "-- sh -c|x --token $TOKEN"),
]


def split(line):
    """Into words: at spaces, but what follows a | is one word."""
    line, _, last = line.replace("SEC", "x7Kq2mZp9").partition("|")
    return [*line.split(), *filter(None, [last])] if line.startswith("--") else [line]


@pytest.mark.parametrize("line", HIDDEN)
def test_a_credential_is_hidden_however_it_is_given(line):
    hidden = hide_words(words := split(line))
    assert "x7Kq2mZp9" not in " ".join(hidden)
    assert hide_words(hidden) == hidden
    if words[0] == "--":
        assert reveal(hidden) == words
        assert ("{lr}" in hidden[-1]) == ("{lr}" in line)


@pytest.mark.parametrize("line", LEFT_ALONE)
def test_what_only_resembles_one_is_left_alone(line):
    assert hide_words(split(line)) == split(line)


@given(st.lists(st.sampled_from([*"a1 =:@/'\",{}-", "token", "--password", "://"])).map("".join))
def test_revealing_undoes_hiding(text):
    # The real digest of a short secret is slow on purpose.
    with patch.object(secrets, "digest", lambda text: f"{crc32(text.encode()):08x}"):
        assert reveal(hide({"a": text, "password": text})) == {"a": text, "password": text}


def test_output_loses_its_secrets_and_nothing_else():
    hide({"password": "abc", "token": "swordfish", "secret": "p@ss w0rd"})
    kept = "abc 0.31, swordfishes, loss per token: 2.5e-1, Unexpected token: comma"
    assert redact(kept) == kept
    for line, secret in {
        "Namespace(password='abc')": "abc",
        "['x.py', '--password', 'abc']": "abc",
        "logging in with swordfish.": "swordfish",
        "GET /?q=p%40ss%20w0rd": "w0rd",
        "api_key: never5seen before": "never5seen",
        "at mysql://me:unseen@h": "unseen",
    }.items():
        assert secret not in redact(line)


ISSUED = ["hf_" + "aBcD" * 9, "ghp_" + "a1B2" * 9, "sk-proj-" + "a1B2" * 12, "AKIA" + "MADE" * 4]


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        *[("Logging in with {}.\n", token) for token in ISSUED],
        ("Namespace(lr=0.1, db_password='{}', seed=0)", "open sesame"),
        ('{{"api_key": "{}", "lr": 0.1}}', "sesame"),
        ("db:\n  password: {}\n  user: ann\n", "sesame"),
        ("DB_PASSWORD={}\n", "sesame"),
    ],
)
def test_so_does_a_secret_that_only_the_script_knew(form, secret):
    assert redact(form.format(secret)) == form.format("REDACTED")


def test_a_token_is_known_by_its_shape_and_other_words_are_not():
    words = ["--", "x", ISSUED[0], f"--login={ISSUED[1]}"]
    assert [word[:9] for word in hide_words(words)[2:]] == ["REDACTED-", "--login=R"]
    assert reveal(hide_words(words)) == words
    kept = "hf_hub_download sk-learn-on-a-table-of-houses task-1 pad_token='<pad>'\nmax_tokens: 5\n"
    kept += "    login(token=args.token)\nBad password: try again\nUnexpected token: ','\n"
    assert redact(kept) == kept
