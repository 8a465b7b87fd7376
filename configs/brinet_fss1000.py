_base_ = ["brinet_pascal.py"]

source = dict(type="Fss1000Masks", data_root="data/fss1000", class_lists=None)
train_dataloader = dict(dataset=dict(source=dict(source, split="trn"), fold=None))
val_dataloader = test_dataloader = dict(
    dataset=dict(source=dict(source, split="test"), fold=None, episodes=None)
)
