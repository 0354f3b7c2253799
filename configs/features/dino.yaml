# Dense DINOv2 patches. options.backbone names another of timm's DINOv2 models.
name: dino
