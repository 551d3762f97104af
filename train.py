"""Train a model: `python train.py model=cnn4 data.size=240`. `--help` lists the options."""

from pneumo.cli.hydra_app import main

if __name__ == "__main__":
    main()
