# Binary cross-entropy; categorical cross-entropy with more than two classes.
_target_: pneumo.modules.losses.CrossEntropy
