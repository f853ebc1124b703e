"""The drafters. To add one, write its file and list it here."""

from specrl.engine.drafters.base import MainDrafter
from specrl.engine.drafters.heads.drafters import BlockDrafter, Eagle3Drafter, MtpDrafter
from specrl.engine.drafters.model import ModelDrafter
from specrl.engine.drafters.suffix import SuffixDrafter

# The first that claims --draft runs, with lookup beside it.
MAIN_DRAFTERS: list[type[MainDrafter]] = [
    SuffixDrafter,
    MtpDrafter,
    Eagle3Drafter,
    BlockDrafter,
    ModelDrafter,
]
