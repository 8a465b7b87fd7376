"""The registered models and their parts."""

from wsod_fss.models.adaptation.adapter import SupportAdapter
from wsod_fss.models.adaptation.domain import DomainShift
from wsod_fss.models.adaptation.fusion import ProbeFusion
from wsod_fss.models.adaptation.probe import KernelProbe
from wsod_fss.models.adaptation.self_check import SelfCheck
from wsod_fss.models.adaptation.views import SupportViews
from wsod_fss.models.backbones.networks import SmallCNN, TimmNetwork, VGG16Backbone
from wsod_fss.models.backbones.vit import ViTBackbone
from wsod_fss.models.base import BackboneModel
from wsod_fss.models.data_preprocessors.preprocessors import EpisodePreprocessor, ImagePreprocessor
from wsod_fss.models.decode_heads.brinet.correlation import (
    MultiPathCorrelation,
    NormalizedCorrelation,
)
from wsod_fss.models.decode_heads.brinet.decoder import BriNetDecoder
from wsod_fss.models.decode_heads.brinet.exchange import InformationExchange
from wsod_fss.models.decode_heads.similarity.correlation import KernelCorrelation
from wsod_fss.models.decode_heads.similarity.decoder import AffinityDecoder
from wsod_fss.models.decode_heads.similarity.exchange import LabelExchange
from wsod_fss.models.dense_heads.box_voting import BoxVoting
from wsod_fss.models.dense_heads.instance_heads import ExtentVotingHead, SigmoidMaskHead
from wsod_fss.models.dense_heads.location_head import LocationHead
from wsod_fss.models.dense_heads.segmentation_head import SegmentationHead
from wsod_fss.models.dense_heads.voting_head import VotingProposalHead
from wsod_fss.models.detectors.base import DetectorOutput, WeakDetector
from wsod_fss.models.detectors.oicr import OICR
from wsod_fss.models.detectors.wccn import WCCN
from wsod_fss.models.detectors.wsddn import WSDDN
from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.models.necks.level_projection import LevelProjector
from wsod_fss.models.necks.whitening import WhiteningNeck
from wsod_fss.models.roi_heads.mil_head import MILHead
from wsod_fss.models.roi_heads.roi_extractor import MatrixRoIPool, RoIFeatureExtractor
from wsod_fss.models.segmentors.base import FewShotSegmentor
from wsod_fss.models.segmentors.brinet import BriNet
from wsod_fss.models.segmentors.canet import CaNet
from wsod_fss.models.segmentors.pgnet import PGNet
from wsod_fss.models.segmentors.refinement import OnlineRefinement
from wsod_fss.models.segmentors.sam_refiner import SAMMaskRefiner
from wsod_fss.models.segmentors.similarity_brinet import SimilarityBriNet
from wsod_fss.models.segmentors.structures import FeatureBatch, MaskPrediction
from wsod_fss.models.segmentors.zoom import QueryZoom
from wsod_fss.models.task_modules.cam_proposals import CAMProposalGenerator
from wsod_fss.models.task_modules.dense_targets import DenseTargetAssigner
from wsod_fss.models.task_modules.instance_mining import InstanceMiner
from wsod_fss.models.task_modules.pseudo_label_refiners import (
    CAMPseudoLabelRefiner,
    SAMPseudoLabelRefiner,
)
from wsod_fss.models.test_time_augs.merging import FewShotTTAModel, WeakDetTTAModel

__all__ = [
    "OICR",
    "WCCN",
    "WSDDN",
    "AffinityDecoder",
    "BackboneModel",
    "BoxVoting",
    "BriNet",
    "BriNetDecoder",
    "CAMProposalGenerator",
    "CAMPseudoLabelRefiner",
    "CaNet",
    "DenseTargetAssigner",
    "DetectorOutput",
    "DomainShift",
    "EpisodePreprocessor",
    "ExtentVotingHead",
    "FeatureBatch",
    "FewShotSegmentor",
    "FewShotTTAModel",
    "ImagePreprocessor",
    "InformationExchange",
    "InstanceMiner",
    "KernelCorrelation",
    "KernelProbe",
    "LabelExchange",
    "LevelProjector",
    "LocationHead",
    "MILHead",
    "MaskPrediction",
    "MatrixRoIPool",
    "MultiPathCorrelation",
    "NormalizedCorrelation",
    "OnlineRefinement",
    "PGNet",
    "PaddedFeatures",
    "ProbeFusion",
    "QueryZoom",
    "RoIFeatureExtractor",
    "SAMMaskRefiner",
    "SAMPseudoLabelRefiner",
    "SegmentationHead",
    "SelfCheck",
    "SigmoidMaskHead",
    "SimilarityBriNet",
    "SmallCNN",
    "SupportAdapter",
    "SupportViews",
    "TimmNetwork",
    "VGG16Backbone",
    "ViTBackbone",
    "VotingProposalHead",
    "WeakDetTTAModel",
    "WeakDetector",
    "WhiteningNeck",
]
