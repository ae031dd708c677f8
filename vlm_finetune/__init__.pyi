from vlm_finetune.commands.compare.compare import compare as compare
from vlm_finetune.commands.evaluate.evaluate import evaluate as evaluate
from vlm_finetune.commands.export.export import export as export
from vlm_finetune.commands.predict.predictor import Predictor as Predictor
from vlm_finetune.commands.serve.server import Server as Server
from vlm_finetune.commands.serve.server import serve as serve
from vlm_finetune.commands.train.api import Run as Run
from vlm_finetune.commands.train.api import train as train
from vlm_finetune.config import Settings as Settings
from vlm_finetune.config.recipe import default_recipe as default_recipe
from vlm_finetune.datamodule import FinetuneDataModule as FinetuneDataModule
from vlm_finetune.module import FinetuneModule as FinetuneModule
from vlm_finetune.utils.errors import RunError as RunError
from vlm_finetune.utils.errors import UserError as UserError

__version__: str
