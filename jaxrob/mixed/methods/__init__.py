"""The ways of fitting, which differ in the variances that their scale equations expect."""
