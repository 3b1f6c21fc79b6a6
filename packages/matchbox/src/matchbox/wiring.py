"""Connects each of `upcalls` to the layer that serves it."""

from matchbox import trainers, upcalls
from matchbox.dispatch.autograd import flags
from matchbox.dispatch.router import dispatch
from matchbox.entry import compiled_calls, decorated_calls
from matchbox.flow.calls.routing import call
from matchbox.merge import merge, merge_column
from matchbox.mutation.writes import refresh_view
from matchbox.tracking.twins import deep_copy

upcalls.connect(
    dispatch=dispatch,
    call=call,
    rewritten=decorated_calls.rewritten_or_watched,
    resume=decorated_calls.resume,
    merge=merge,
    merge_column=merge_column,
    read_flag=flags.read,
    set_gradient=flags.set_gradient,
    deep_copy=deep_copy,
    refresh_view=refresh_view,
    compiler=compiled_calls.Compiler,
    install_patches=trainers.install,
)
