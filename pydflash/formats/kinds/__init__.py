"""The registry of drafter kinds. Plain DFlash is the backbone alone, which `formats.dflash` converts."""

from pydflash.formats.kinds import arctic, dflash2, dspark
from pydflash.formats.kinds.kind import BackboneKind, Kind, StandaloneKind

KINDS: tuple[Kind, ...] = (dflash2.KIND, dspark.KIND, arctic.KIND)

BACKBONE_KINDS = [kind for kind in KINDS if isinstance(kind, BackboneKind)]
STANDALONE_KINDS = [kind for kind in KINDS if isinstance(kind, StandaloneKind)]
