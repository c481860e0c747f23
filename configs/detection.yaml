dataset:
  files: data/instances_train.json
  fields: [file_name, boxes, classes]
  decode:
    image:
      source: {column: file_name, root: data/coco}
      ops: [{RandomResizedCrop: {size: 512, scale: [0.3, 1]}}, RandomFlip]
    boxes: {like: image, format: xyxy, to: relative_cxcywh}
batch_size: 16
shuffle: true
