"""The renderer of each causal template."""

from collections.abc import Callable

from branchwise.model.rendering import Renderer
from branchwise.model.spec import BracketTemplate, ChatTemplate, JinjaTemplate, ModelSpec, Template
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.foreign.brackets import BracketRenderer
from branchwise.model.tree.foreign.chat import ChatRenderer
from branchwise.model.tree.foreign.jinja import JinjaRenderer
from branchwise.model.tree.render import TreeRenderer

_RENDERERS: dict[type, Callable[[SafeTokenizer, ModelSpec, bytes], Renderer]] = {
    Template: TreeRenderer,
    ChatTemplate: ChatRenderer,
    BracketTemplate: BracketRenderer,
    JinjaTemplate: JinjaRenderer,
}


def renderer_for(tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> Renderer:
    """`owner` keeps this model's segments apart from others' in a shared cache."""
    return _RENDERERS[type(spec.template)](tokenizer, spec, owner)
