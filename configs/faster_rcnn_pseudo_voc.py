# mmdet's own Faster R-CNN, on the boxes that tools/export_pseudo_boxes.py wrote.
_base_ = ["mmdet::_base_/models/faster-rcnn_r50_fpn.py", "_base_/runtime.py"]

default_scope = "mmdet"
model = dict(
    backbone=dict(init_cfg=dict(checkpoint="hf://timm/resnet50.tv_in1k")),
    roi_head=dict(
        bbox_roi_extractor=dict(roi_layer=dict(use_torchvision=True)),
        bbox_head=dict(num_classes=20),
    ),
)
classes = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
load = dict(type="LoadImageFromFile")
resize = dict(type="Resize", scale=(1000, 600), keep_ratio=True)
boxes = dict(type="LoadAnnotations", with_bbox=True)
pack = dict(type="PackDetInputs")
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type="wsod_fss.ResumableSampler"),
    dataset=dict(
        type="CocoDataset",
        metainfo=dict(classes=classes),
        data_root="data/VOCdevkit",
        data_prefix=dict(img="VOC2007/JPEGImages"),
        ann_file="pseudo_boxes.json",
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=[load, boxes, resize, dict(type="RandomFlip", prob=0.5), pack],
    ),
)
test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="VOCDataset",
        data_root="data/VOCdevkit",
        data_prefix=dict(sub_data_root="VOC2007"),
        ann_file="VOC2007/ImageSets/Main/test.txt",
        test_mode=True,
        pipeline=[load, resize, boxes, pack],
    ),
)
val_dataloader = dict(
    test_dataloader,
    dataset=dict(
        test_dataloader["dataset"], ann_file="VOC2007/ImageSets/Main/val.txt", indices=200
    ),
)
val_evaluator = test_evaluator = dict(type="VOCMetric", eval_mode="11points")
train_cfg = dict(type="wsod_fss.ReproducibleLoop", epochs=12)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.0025, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, end=2),
    dict(type="MultiStepLR", milestones=[75], end=100),
]
auto_scale_lr = dict(enable=True, base_batch_size=2)
