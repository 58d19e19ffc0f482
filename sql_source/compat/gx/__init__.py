"""The everyday objects of Great Expectations 1.x, as thin names over our suites, assets and validators."""
