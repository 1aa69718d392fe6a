"""The association between two categorical variables."""

from .._mirror import mirror
from .cramers import CramersV
from .pearson import PearsonsContingencyCoefficient
from .theils_u import TheilsU
from .tschuprows import TschuprowsT

__all__ = ["CramersV", "PearsonsContingencyCoefficient", "TheilsU", "TschuprowsT"]

mirror(globals())
