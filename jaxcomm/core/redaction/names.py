"""Tells from the name of a variable, an option or a setting whether it holds a secret."""

import functools
import re

_SECRET_WORD = re.compile(
    r"(.*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)|(API|ACCESS|AUTH|PRIVATE|SECRET)?KEY)"
    r"S?[0-9]*|PASS|O?AUTH|AUTHORIZATION"
)
# Training and compiler logs are full of keys, passes and tokens, so this pattern is stricter.
_IN_A_LOG = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|(api|access|auth|private|secret|account|_)key"
    r"|authorization|(amz|goog)_signature)[0-9]*$"
)
# In a command, more is lost by a secret that stays than by a harmless value that goes.
_IN_A_COMMAND = re.compile(
    r"(token|secret|passw(or)?d|passphrase|passcode|credential|creds|authorization|key)s?[0-9]*(_|$)"
    r"|(^|_)(o?auth|bearer|cookies?)(_|$)|(^|_)(pw|pat)[0-9]*$|(?<!by)(pass|pwd)[0-9]*$"
)
_HARMLESS = re.compile(
    r"_(path|file|dir|sock|name|type|mode|url|uri|token_ids?|len|length|size|dim|heads)$"
    r"|(rng|fold_in)_key$|_key_reuse$|_pkey$|(^|_)(max|num|n)_\w*tokens$|tokens_per_"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|next|per)_token$"
)


def is_secret(variable: str) -> bool:
    """Judges a variable by the words in its name: NCCL_API_KEY is secret, NCCL_IB_PKEY is not."""
    words = variable.upper().split("_")
    return any(map(_SECRET_WORD.fullmatch, words)) and not _HARMLESS.search(variable.lower())


@functools.lru_cache(maxsize=4096)
def is_secret_in_a_log(name: str) -> bool:
    if name.isupper():
        return is_secret(re.sub(r"\W", "_", name))
    return bool(_IN_A_LOG.search(words := _words(name))) and not _HARMLESS.search(words)


def is_secret_in_a_command(name: str) -> bool:
    plain = {_words(name), _words(name.lower())}
    return any(map(_IN_A_COMMAND.search, plain)) and not any(map(_HARMLESS.search, plain))


def _words(name: str) -> str:
    """Spells --wandb.apiKey as wandb_api_key."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
