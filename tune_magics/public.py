"""The one list of public names. A verb's line here registers it, and sets its place in the help."""

# isort: skip_file
# fmt: off
from tune_magics.errors import TuneError as TuneError
from tune_magics.verbs.check import DataReport as DataReport, check as check
from tune_magics.verbs.synth import synth as synth
from tune_magics.verbs.models import models as models
from tune_magics.verbs.estimate import Estimate as Estimate, estimate as estimate
from tune_magics.verbs.config import config as config
from tune_magics.verbs.train.verb import train as train
from tune_magics.verbs.train.run import Run as Run
from tune_magics.verbs.eval.verb import evaluate as evaluate
from tune_magics.verbs.eval.result import Evaluation as Evaluation
from tune_magics.verbs.review.verb import review as review
from tune_magics.verbs.review.result import Review as Review
from tune_magics.verbs.predict import Predictions as Predictions, predict as predict
from tune_magics.verbs.report import report as report
from tune_magics.verbs.export import Export as Export, export as export
from tune_magics.verbs.chat.verb import Chat as Chat, chat as chat
from tune_magics.verbs.serve import Server as Server, serve as serve
from tune_magics.verbs.deploy import deploy as deploy
from tune_magics.verbs.publish import publish as publish
from tune_magics.verbs.recipe.verb import recipe as recipe
from tune_magics.verbs.runs.verb import runs as runs, stop as stop
from tune_magics.verbs.doctor import doctor as doctor
from tune_magics.verbs.explain import explain as explain
from tune_magics.verbs.pack import pack as pack
