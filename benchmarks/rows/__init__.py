"""The benchmark's rows. A peer is imported only when it is set up, since only one environment has it."""

from rows import conformer, mvdr, rooms, srp, train_step, transducer, wpe

ROWS = {
    "rooms": rooms.ROW,
    "mvdr": mvdr.ROW,
    "srp": srp.ROW,
    "wpe": wpe.ROW,
    "transducer": transducer.EXACT,
    "transducer_pruned": transducer.PRUNED,
    "conformer": conformer.make_row(is_mixed=True),
    "conformer_equal_lengths": conformer.make_row(is_mixed=False),
    "train_step": train_step.make_row(train_step.SMALL),
    "train_step_large": train_step.make_row(train_step.LARGE),
    "train_step_large_compiled": train_step.make_row(train_step.LARGE, is_compiled=True),
}
