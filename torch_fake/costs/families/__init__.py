"""The cost records, a file per family of operators. Every file here is loaded.

Scratch rules follow the CUDA kernels' source. Time rules take their constants from `speeds.Constants`.
"""

from torch_fake import package

package.import_all(__name__)
