"""What is masked in a command, a message and source code, and what stays readable."""

import base64
import random
import re
import shlex
import string
import textwrap
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS

from unstall.common.masking.text import mask_command, mask_echoes, mask_keys, mask_label, mask_text, mask_value
from unstall.common.masking.words import MASK, mask_file_name, mask_urls
from unstall.report.advice import read_excerpt

# Where something says that it is a secret, even a short word must go.
ANNOUNCED = r"""
--token SECRET
--hfToken SECRET
--api-key=SECRET
--db-pass SECRET
-password SECRET
--secret-access-key-value=SECRET
--set=password=SECRET
+logger.wandb.api_key=SECRET
++wandb.key=SECRET
env PGPASSWORD=SECRET python
-e AWS_ACCESS_KEY_ID=SECRET
-pSECRET
-p SECRET
-k SECRET
-u alice:SECRET
--user=alice.smith:SECRET
--auth alice SECRET
--api-keys first SECRET
--proxy alice:SECRET@proxy.example:3128
--password -SECRET
--password 'two SECRET'
--password=a,b=SECRET
--opts DB.PASSWORD SECRET
--opts wandb.api_key SECRET db.password SECRET hub.token SECRET
--set=db.password SECRET
--opts db/password SECRET
--mysqlpwd SECRET
--psk SECRET
https://host.example/token/SECRET/a
s3://bucket/token/SECRET/a
host.example/a.tar?sig=SECRET&code=SECRET
bash -c 'train --opts db.password SECRET'
bash -c 'aws configure set aws_secret_access_key SECRET'
bash -c 'wandb login SECRET && train'
wandb login SECRET
--opts lr=0.1,password=SECRET,epochs=3
--db 'Server=db;User Id=me;Pwd=SECRET;Port=1'
--db 'host=db password=SECRET'
--config '{"lr": 0.1, "api_key": "SECRET"}'
--config '{"auth": {"user": "me", "word": "SECRET"}}'
--config '{"password":"a \" SECRET"}'
--config '{"args": ["--token", "SECRET"]}'
--config "{'headers': {'Authorization': 'Bearer SECRET'}}"
+store={secret_access_key:SECRET,region:eu}
-H 'Authorization: Bearer SECRET'
-H Authorization: Bearer SECRET
-H 'Cookie: theme=dark; id=SECRET'
'--header=X-Api-Key: SECRET'
--header='X-Auth-Token: Token SECRET'
https://bucket.example/shard.tar?X-Amz-Signature=SECRET&X-Amz-Expires=60
https://account.example/shard.tar?sv=2024&anything=SECRET
https://host.example/a?SECRET
https://host.example/a#SECRET
https://SECRET@git.example/team/data.git
https://SECRET:x-oauth-basic@git.example/data.git
postgresql://trainer:SECRET@db.example/samples
postgresql://trainer:a/b#c?SECRET@db.example/samples
postgresql://trainer:a@SECRET@db.example/samples
redis://:SECRET@cache:6379/0
jdbc:sqlserver://db:1433;user=me;password=SECRET
--urls s3://a/b,https://me:SECRET@c/d
--urls 'https://a/b,https://c/d?sig=SECRET'
--urls 'zip://a::https://me:SECRET@c/d'
--shards 'pipe:curl -s -H "Authorization: Bearer SECRET" https://host.example/{0..9}.tar'
bash -c 'export HF_TOKEN=SECRET && python train.py'
bash -c 'TOKEN="a SECRET" python train.py'
bash -c 'python train.py --token SECRET --epochs 3'
bash -c "python train.py --password 'a SECRET'"
bash -c 'mysql -pSECRET; curl -u me:SECRET host'
bash -c 'train --config "{\"password\": \"SECRET\"}"'
python -c 'import hub; hub.login("SECRET")'
python -c 'connect(password="SECRET")'
python -c 'os.environ["HF_TOKEN"] = "SECRET"'
python -c 'os.environ.setdefault("HF_TOKEN", "SECRET")'
"""
# These names may announce a count too, so numbers stay.
DOUBTFUL = """
--tokens SECRET
--tokens first SECRET
--tokens=[first,SECRET]
--key-openai=SECRET
--access-code SECRET
--license SECRET
--config '{"tokens": "SECRET"}'
bash -c 'train --tokens SECRET'
https://host.example/v1/keys/SECRET
https://host.example/hooks/SECRET
"""
NAMELESS = """
SECRET
--db SECRET
-a SECRET
db=SECRET,lr=1
--config '{"db": "SECRET"}'
https://host.example/SECRET/a
bash -c 'echo SECRET | tool'
"""
UNANNOUNCED = """
SECRET
--wandb SECRET
--name SECRET
--model=SECRET
-tSECRET
--SECRET
SECRET=1
a.b=[x,SECRET]
env WHATEVER=SECRET python
--notes 'made with SECRET today'
--config '{"x": ["SECRET"]}'
-H 'X-Custom: SECRET'
--notify https://hooks.example/services/T000/B000/SECRET
--notify hooks.example/services/SECRET
--notify https://api.example/botSECRET/send
bash -c 'wandb login SECRET; python train.py'
bash -c 'echo SECRET | tool'
python -c 'go("SECRET")'
"""
TOKENS = [
    "made-up-0000000000-0000000000",
    "hf_MadeUpMadeUpMadeUpMadeUpMadeUp0001",
    "FAKEFAKEFAKEFAKE0000",
    "00000000-fa4e-4a4e-8a4e-fa4efa4efa4e",
    "fa4e" * 10,
    "eyJmYWtlIjoxfQ.eyJmYWtlIjoyfQ.ZmFrZWZha2VmYWtl",
]
ORDINARY = """
python train.py --epochs 90 --lr 3e-4 --wd=0.05 -b 256 -j4 --amp --no-eval -a resnet50 -p 10 /data/imagenet
python -u -m torch.distributed.run --nproc-per-node=8 --rdzv-endpoint node-01.cluster.local:29500 train.py
env CUDA_VISIBLE_DEVICES=0,1 NCCL_DEBUG=INFO python train.py --device cuda:0 --seed 1234567890
run.py --model meta-llama/Meta-Llama-3.1-8B-Instruct --tokenizer gpt2 --max-tokens 512 --pad-token-id 0
run.py --model swin_base_patch4_window7_224.ms_in22k --sched CosineAnnealingLR --by recall@5 --size 1024x1024
run.py --label-key cell_type --pin-memory true --use-auth-token --token-file ~/.cache/token --key-dim 64
run.py model=vit_b16 +trainer.precision=bf16-mixed ~callbacks.early data.mean=[0.5,0.5] 'split=train[:10%]'
run.py --data 's3://my-bucket/shards/train-{000000..000999}.tar' --eval https://host.example:8080/v2/val-01.tar
run.py --out /tmp/tmpa8x_3kq9/2024-06-01_12-30-00/ckpt-000100.pt --resume ./last.ckpt --data '../d/*.parquet'
run.py --config '{"lr": 0.1, "layers": [2, 2], "act": "gelu"}' --prompt 'a photo of a cat' --time 01:30:00
run.py --run-name sweep_a1b2c3d4 --data /data/größe/日本語 --data hf://datasets/team/set@main/train
run.py --urls 'pipe:curl -s -L https://host.example/train-{000..099}.tar || true'
bash -c 'cd $HOME/work && python train.py --lr 0.1 > log.txt 2>&1'
python -c 'import torch.utils.data; print(torch.utils.data.get_worker_info())'
srun --gres=gpu:a100:8 -N 2 python -m my_package.train_v2.main_distributed --entry pkg.data:make
run.py cifar10 -a vit_base_patch16_224 --tokens 20B --keys ./a.json --max-tokens auto --special-tokens none
run.py --opts model.backbone resnet50 data.image_key jpg secrets.yaml fold3 --amp bfloat16 --ssl dinov2 --exp pilot2
run.py --master-addr hopper12 --sort-keys length --token-type bpe --lang-code en --keypoints coco17
unstall bench old/loaders.py:make --sweep num_workers=0,2,4 --set layer_key=counts
"""


def planted(form, secret):
    return [word.replace("SECRET", secret) for word in shlex.split(form)]


def lines(block):
    return textwrap.dedent(block).strip().splitlines()


@pytest.mark.parametrize("form", lines(ANNOUNCED))
def test_an_announced_secret_is_masked_however_plain(form):
    for secret in ("hunter2", "swordfish", "mysecret", "48151623", *TOKENS):
        shown = mask_command(["run.py", *planted(form, secret), "--model", "resnet50"])
        assert secret not in " ".join(shown) and shown[-2:] == ("--model", "resnet50")
        assert mask_command(shown) == shown


@pytest.mark.parametrize("form", lines(DOUBTFUL) + lines(NAMELESS))
def test_a_word_needs_a_harmless_name_or_a_harmless_shape(form):
    words = ["swordfish"] if form in lines(DOUBTFUL) else []
    for secret in (*words, "hunter2", "Winter2024", "s3cr3t-VALUE", "passw0rd", *TOKENS):
        shown = mask_command(["run.py", *planted(form, secret)])
        assert secret not in " ".join(shown) and mask_command(shown) == shown


def test_a_token_in_the_path_of_a_file_is_masked_and_files_stay_distinct():
    for token in TOKENS:
        shown = mask_file_name(f"/data/{token}/a.jpg")
        assert re.fullmatch(r"/data/\*\*\*[0-9a-f]{12}(\.\w+)?/a\.jpg", shown) and mask_file_name(shown) == shown
    draw = random.Random(0)
    hashed = {mask_file_name(f"/data/{draw.randbytes(20).hex()}.jpg") for _ in range(5000)}
    assert len(hashed) == 5000 and all(path.startswith("/data/***") and path.endswith(".jpg") for path in hashed)
    for path in ("/coco/COCO_train2014_000000391895.jpg", "/val/n01440764/ILSVRC2012_val_00000293.JPEG"):
        assert mask_file_name(path) == path


@pytest.mark.parametrize("form", lines(UNANNOUNCED))
def test_a_token_is_masked_wherever_it_stands(form):
    for secret in TOKENS:
        shown = mask_command(planted(form, secret))
        assert secret[-12:] not in " ".join(shown) and mask_command(shown) == shown


def test_random_tokens_are_masked_with_no_name_to_go_by():
    draw = random.Random(0)
    tokens = []
    for _ in range(300):
        tokens += [
            draw.randbytes(16).hex(),
            str(uuid.UUID(int=draw.getrandbits(128))),
            base64.b64encode(draw.randbytes(30)).decode(),
            base64.urlsafe_b64encode(draw.randbytes(32)).decode(),
            "".join(draw.choices(string.ascii_letters + string.digits, k=24)),
        ]
    assert [token for token in tokens if MASK not in mask_command([token])[0]] == []


@pytest.mark.parametrize("line", lines(ORDINARY))
def test_an_ordinary_command_stays_as_typed(line):
    assert list(mask_command(shlex.split(line))) == shlex.split(line)


def test_the_neighbours_of_a_secret_stay():
    words = [
        "lr=0.1,password=hunter2,epochs=3",
        "https://me:hunter2@host/a.tar?part=1&sig=abc",
        "sh -x --token a --n 2",
    ]
    assert mask_command(words) == (
        "lr=0.1,password=***,epochs=3",
        "https://***@host/a.tar?part=1&sig=***",
        "sh -x --token *** --n 2",
    )


def test_only_a_long_token_has_a_digest():
    assert len({mask_value("token", token) for token in TOKENS}) == len(TOKENS)
    assert mask_value("token", TOKENS[0]) == "***c194"  # histories match configurations by it
    guessable = [("token", "hunter2"), ("password", "correct-horse-battery-staple"), ("db", "Tr0ub4dor!3")]
    assert {mask_value(*pair) for pair in guessable} == {"***"}


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("403 for url: https://host/a.tar?sig=abc.", "403 for url: https://host/a.tar?sig=***."),
        (
            "retries exceeded with url: /a.tar?sig=abc&code=def (x)",
            "retries exceeded with url: /a.tar?sig=***&code=*** (x)",
        ),
        ("wandb.api_key is not set, and hub.login failed", None),
        ("the password for admin is hunter2", "the password for admin is ***"),
        ("Invalid token 'swordfish'", "Invalid token '***'"),
        ("[Errno 2] No such file or directory: '/data/train/0001.jpg'", None),
        ("password authentication failed for user trainer", None),
        ("stack expects each tensor to be equal size, but got [3, 224, 224] at entry 0", None),
        ("'_MultiProcessingDataLoaderIter' object has no attribute 'next'", None),
        ("make needs the argument token. Give it with --set token=VALUE.", None),
    ],
)
def test_a_message_keeps_its_sense(message, shown):
    assert mask_text(message) == (shown or message)


def test_a_known_secret_is_masked_where_a_message_repeats_it():
    known = {"me:swordfish": "me:***", "resnet": "resnet"}
    assert mask_echoes("resnet refused swordfish for me", known) == "resnet refused *** for me"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([*" \n\"'\\=:,;@?#&/{}[]()-*", "a", "7", "token", "-p", "http://", "\ud800"])).map("".join)
)
def test_any_text_is_taken(text):
    assert mask_text(text).count("\n") <= text.count("\n")
    assert len(mask_command([text, text])) == 2
    for mask in (mask_label, mask_keys, mask_urls, mask_file_name):
        assert isinstance(mask(text), str)


def excerpt(tmp_path, source, line=1):
    (tmp_path / "train.py").write_text(source + "\n")
    return read_excerpt(str(tmp_path / "train.py"), line, None)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('password = "hunter2"', 'password = "***"'),
        ('user, pwd = "me", b"hunter2"', 'user, pwd = "***", b"***"'),
        ("pin = 48151623", "pin = ***"),
        (
            'def load(split="train", token: str = "a", mode="r"): ...',
            'def load(split="train", token: str = "***", mode="r"): ...',
        ),
        ('get(url, auth=("me", "hunter2"), mode="r")', 'get(url, auth=("***", "***"), mode="r")'),
        ('h = {"X-Api-Key": "hunter2", "Accept": "json"}', 'h = {"X-Api-Key": "***", "Accept": "json"}'),
        ('os.environ["HF_TOKEN"] = "hunter2"', 'os.environ["HF_TOKEN"] = "***"'),
        ('token = os.getenv("HF_TOKEN", "hunter2")', 'token = os.getenv("HF_TOKEN", "***")'),
        ('add_argument("--password", default="hunter2")', 'add_argument("--password", default="***")'),
        ('u = f"https://me:hunter2@{host}/{i:05}.tar"', 'u = f"https://***@{host}/{i:05}.tar"'),
        ('secret = (\n    "hun"  # first\n    "ter2"\n)', 'secret = (\n    "***"  # first\n    "***"\n)'),
        ('c = """\npassword: a b\nuser: me"""', 'c = """\npassword: ***\nuser: me"""'),
        ("go()  # the old password was hunter2", "go()  # the old password was ***"),
        ('# token = "hunter2"', '# token = "***"'),
        ('x = Image.open(f"{root}/{index:05d}.jpg").convert("RGB")  # decode, then crop', None),
        ('for key in ("image", "label"): out[key] = batch["attention_mask"]', None),
        ('token = line.split(",")[0] + "\\n"', None),
        ('rearrange(x, "b c h w -> b (c h w)"); re.sub(r"\\s+", " ", "%05d.png" % i)', None),
    ],
)
def test_literals_and_comments_are_masked_and_code_stays(tmp_path, source, shown):
    assert "\n".join(excerpt(tmp_path, source).lines) == (shown or source)


def test_an_excerpt_may_begin_inside_a_secret(tmp_path):
    source = 'private_key = """\n' + "word\n" * 20 + '"""\nload()'
    assert excerpt(tmp_path, source, 23).lines == (*["***"] * 4, '"""', "load()")


def test_source_that_cannot_be_masked_is_not_shown(tmp_path):
    result = excerpt(tmp_path, 'password = "hunter2')
    assert result.lines == () and "not readable" in result.caution


def test_the_examples_in_the_manual():
    manual = "".join(path.read_text() for path in (TESTS.parent / "docs").glob("*.md"))
    [table] = re.findall(r"^\| given \| stored \|\n.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", table, re.MULTILINE)
    assert rows and [" ".join(mask_command(typed.split())) for typed, _ in rows] == [stored for _, stored in rows]


@pytest.mark.parametrize(
    ("mask", "typed", "masked"),
    [
        (mask_label, "make batch_size=8 password=abc #2", "make batch_size=8 password=*** #2"),
        (mask_keys, "batch['image']['token=abc']", "batch['image']['token=***']"),
        (mask_urls, "hunter2 (see https://me:abc@host:80/a).", "hunter2 (see https://***@host:80/a)."),
        (mask_urls, "https://me:abcdef", "https://***"),
        (mask_urls, f"s3://bucket/{TOKENS[2]}?key=1", f"s3://bucket/{TOKENS[2]}?key=***"),
        (mask_file_name, "/data/https:/me:abc@host/a.tar", "/data/https:***"),
        (mask_file_name, "/data/a.tar?sig=abc", "/data/a.tar?***"),
    ],
)
def test_each_kind_of_text_keeps_its_harmless_parts(mask, typed, masked):
    assert mask(typed) == masked
