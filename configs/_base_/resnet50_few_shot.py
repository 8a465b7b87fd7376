# ResNet-50 without block 4, and with block 3 dilated: 45 x 45 features at 353 px.
model = dict(
    backbone=dict(
        type="mmseg.ResNet",
        depth=50,
        num_stages=3,
        strides=(1, 2, 1),
        dilations=(1, 1, 2),
        out_indices=(0, 1, 2),
    ),
    pretrained="timm/resnet50.tv_in1k",
    refinement=dict(type="OnlineRefinement", steps=20, threshold=0.8, lr=0.025),
)
