# Written by `python -m tests.stubs.make`.
from torchmetrics.functional import *
from torchmetrics.functional import bert_score as bert_score, infolm as infolm
from . import audio as audio
from . import classification as classification
from . import clustering as clustering
from . import detection as detection
from . import image as image
from . import multimodal as multimodal
from . import nominal as nominal
from . import pairwise as pairwise
from . import regression as regression
from . import retrieval as retrieval
from . import segmentation as segmentation
from . import shape as shape
from . import text as text
from . import video as video
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...
