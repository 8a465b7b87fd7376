_base_ = ["wsddn_voc_short.py"]

model = dict(type="wsod_fss.OICR")
