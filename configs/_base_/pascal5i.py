# PASCAL-5i episodes. Each config adds its pipelines.
load = dict(type="LoadImageFromFile")
pack = dict(type="PackEpisodeInputs")
tta_flips = [dict(type="RandomFlip", prob=0.0), dict(type="RandomFlip", prob=1.0)]
tta_model = dict(type="FewShotTTAModel")
episodes = dict(type="EpisodeDataset", fold=0, shots=1, limit=None)
voc = dict(type="PascalMasks", data_root="data/VOCdevkit")
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="ResumableSampler"),
    dataset=dict(episodes, source=dict(voc, split="train")),
)
test_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(episodes, source=dict(voc, split="val"), test_mode=True, episodes=1000, seed=0),
)
# Validation only logs: selecting a checkpoint on the held-out classes would leak them.
val_dataloader = dict(test_dataloader, dataset=dict(test_dataloader["dataset"], limit=48))
val_evaluator = test_evaluator = dict(type="FewShotMetric")
del episodes, voc
