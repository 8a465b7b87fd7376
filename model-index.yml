# Read by `mim search wsod_fss`. Each README has the protocol, hardware and command of these scores.
Collections:
  - Name: WCCN
    Paper: https://arxiv.org/abs/1611.08258
    README: docs/detection.md
  - Name: BriNet
    Paper: https://arxiv.org/abs/2008.06226
    README: docs/few_shot.md
  - Name: WSDDN
    Paper: https://arxiv.org/abs/1511.02853
    README: docs/wsddn.md
  - Name: OICR
    Paper: https://arxiv.org/abs/1704.00138
    README: docs/oicr.md
  - Name: CaNet
    Paper: https://arxiv.org/abs/1903.02351
    README: docs/canet.md
  - Name: PGNet
    README: docs/pgnet.md
Models:
  - Name: wccn_3stage_voc_short
    In Collection: WCCN
    Config: configs/wccn_3stage_voc_short.py
    Results:
      - Task: Weakly Supervised Object Detection
        Dataset: VOC2007
        Metrics: {mAP: 33.1, CorLoc: 53.0}
  - Name: wccn_dinov2_voc
    In Collection: WCCN
    Config: configs/wccn_dinov2_voc.py
    Results:
      - Task: Weakly Supervised Object Detection
        Dataset: VOC2007
        Metrics: {mAP: 56.8, CorLoc: 75.4}
  - Name: wccn_dinov2_sam_voc
    In Collection: WCCN
    Config: configs/wccn_dinov2_sam_voc.py
    Results:
      - Task: Weakly Supervised Object Detection
        Dataset: VOC2007
        Metrics: {mAP: 67.3, CorLoc: 83.1}
  - Name: brinet_dinov2_pascal
    In Collection: BriNet
    Config: configs/brinet_dinov2_pascal.py
    Results:
      - Task: Few-Shot Semantic Segmentation
        Dataset: PASCAL-5i
        Metrics: {1-shot mIoU: 75.3}
  - Name: brinet_pascal_short
    In Collection: BriNet
    Config: configs/brinet_pascal_short.py
    Results:
      - Task: Few-Shot Semantic Segmentation
        Dataset: PASCAL-5i
        Metrics: {1-shot mIoU: 49.3}
  - Name: wsddn_voc_short
    In Collection: WSDDN
    Config: configs/wsddn_voc_short.py
    Results:
      - Task: Weakly Supervised Object Detection
        Dataset: VOC2007, 1500 test images
        Metrics: {mAP: 2.9}
  - Name: oicr_voc_short
    In Collection: OICR
    Config: configs/oicr_voc_short.py
    Results:
      - Task: Weakly Supervised Object Detection
        Dataset: VOC2007, 1500 test images
        Metrics: {mAP: 4.0}
  - Name: canet_pascal_short
    In Collection: CaNet
    Config: configs/canet_pascal_short.py
    Results:
      - Task: Few-Shot Semantic Segmentation
        Dataset: PASCAL-5i, fold 1
        Metrics: {1-shot mIoU: 54.8}
  - Name: pgnet_pascal_short
    In Collection: PGNet
    Config: configs/pgnet_pascal_short.py
    Results:
      - Task: Few-Shot Semantic Segmentation
        Dataset: PASCAL-5i, fold 1
        Metrics: {1-shot mIoU: 54.7}
