"""Every threshold of the guard's judgement, with its reason.

None is a loss or a ratio of losses. Each is a count of steps, or a difference over another
difference, so that no decision depends on the loss's offset or scale.
"""

# When to look. An alarm only starts an experiment, so a false one changes nothing.

#: A step is measured against this many earlier ones, whose quantiles a few outliers cannot move.
WINDOW = 64
#: Fewer steps than this give no usable spread, so the first ones are judged afterwards.
OPENING = 8
#: A loss this many spreads above its level is a spike. Noise with a light tail never gets there.
SPIKE = 10.0

# Samples. A distance is an error, as a multiple of the largest error that is ordinary in the run.

#: From here a sample is a suspect. Even a power-law tail seldom leaves such a gap below its top.
FAR = 10.0
#: From here a sample is bad at first sight, as one update with it can blind Adam for good.
EXTREME = FAR**2
#: The same for the input of a batch norm, whose running variance it would multiply many times.
EXTREME_INPUT = 30.0
#: A suspect that comes back with this share of its error is bad. A sound one is learnt faster.
UNLEARNT = 0.7

# Labels. A task scores each against those of its kind, with all that it knows of their form.

#: Until it has had so many visits, a sample's marks are mostly of a model that knew nothing.
FIRST_VISITS = 3
#: From this score a label is probably wrong.
SUSPECT = 1.0
#: From this score it is turned down. The margin keeps a hard label from going in and out.
TURNED_DOWN = 1.5
#: The most weight that it keeps, so that a sound label can still be learnt, and then come back.
RESIDUAL_WEIGHT = 0.1

# Weights. Harm is what they have lost, as a share of all that the run had learnt.

#: The steps in which a bump may heal. Until then, harm of (PATIENCE / age) ** 2 is tolerated.
PATIENCE = 48
#: Harm below this has healed. It is also how far a trial's rate may fall short of the best.
HEALED = 0.1
#: A run that was thrown to this harm must show after the patience that it still learns.
THROWN = 30.0
#: The same for a run that had clearly learnt. Otherwise one rare label can throw it this far.
THROWN_ONCE_LEARNT = 3.0
#: Weights that grow this much between two snapshots are a witness too. Recipes reach about 2.
GROWN = 3.0
#: A sudden rise of the rate by more than this is itself a witness. Recipes go up to tenfold.
LEAP = 12.0
#: Harm must be this many times what the objective has moved, or an adversary may be the cause.
DRIFT = 10.0
#: No training makes a tensor this many times larger between two snapshots, unless it helps.
EXPLODED = 1e3
#: A net is dead if its typical tensor has this share of the largest gradient. Converging does not
#: do that, as all gradients then fall together.
DEAD = 1e-5
#: A change between steps of this many updates is a replacement. A constraint undoes at most one.
REPLACED = 3.0
#: A loss above this share of a constant's is no better than the constant.
LEARNING = 0.97

# Recovery.

#: The steps of a trial at one rate: enough for momentum to build up, and for a blow-up to show.
TRIAL_STEPS = 2 * OPENING
#: Each rate of a trial is this many times lower than the last. Good rates span about as much.
RATE_STEP = 4.0
#: This many failed steps in a row are no passing fault, and the run gives up.
LONGEST_OUTAGE = 20
