"""Labelled pictures written as COCO, YOLO, VOC or BOP sets."""
