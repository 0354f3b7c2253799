# Things that stand on the ground, in ordinary photos. These are the defaults of ViewSettings.
{}
