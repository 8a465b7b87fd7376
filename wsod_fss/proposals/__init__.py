from wsod_fss.proposals.base import ProposalFile, ProposalSource
from wsod_fss.proposals.opencv import EdgeBoxes, SelectiveSearch

__all__ = ["EdgeBoxes", "ProposalFile", "ProposalSource", "SelectiveSearch"]
