"""From a simplified program to loop IR, fusing as it goes."""
