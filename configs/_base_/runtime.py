default_scope = "wsod_fss"
randomness = dict(seed=0)
env_cfg = dict(mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0))
find_unused_parameters = True
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=100, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=500, max_keep_ckpts=2),
    param_scheduler=dict(type="wsod_fss.ScheduleHook"),
    feature_cache=dict(type="wsod_fss.FeatureCacheHook"),
    calibration=dict(type="wsod_fss.CalibrationHook"),
    export=dict(type="wsod_fss.ModelExportHook"),
    finite_loss=dict(type="wsod_fss.FiniteLossHook"),
    time_estimate=dict(type="wsod_fss.TimeEstimateHook"),
    visualization=dict(type="wsod_fss.VisualizationHook"),
)
visualizer = dict(type="wsod_fss.ResultVisualizer", vis_backends=[dict(type="LocalVisBackend")])
log_processor = dict(by_epoch=False, window_size=100)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
