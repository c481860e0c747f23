# A NeMo manifest, with a line such as {"audio_filepath": "a.flac", "duration": 3.2, "text": "yes"} for each sound.
dataset:
  files: data/manifest.json
  decode:
    audio: {source: {column: audio_filepath}, sample_rate: 16000}
batch_size: 32
batching: {Buckets: {field: audio, length: duration}}
shuffle: true
