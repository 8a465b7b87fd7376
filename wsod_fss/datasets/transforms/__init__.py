"""Pipeline steps. Images are uint8 BGR, as everywhere in OpenMMLab."""
