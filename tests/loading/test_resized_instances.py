"""An `on_resize` function gets the data of an object such as a dataclass, and its result fills the live one."""

import dcheckpoint as dc
from tests.loading.test_nested_objects import Holder
from tests.support.ranks import run_ranks


def test_on_resize_may_give_the_data_or_an_object(tmp_path):
    run_ranks(2, lambda rank: dc.save({"own": dc.PerRank(Holder(rank + 1))}, tmp_path))
    for make in (dict, Holder):
        holder = Holder(0)
        total = dc.PerRank(holder, lambda saved, make=make: make(inner=sum(each["inner"] for each in saved)))
        dc.load({"own": total}, tmp_path)
        assert holder.inner == 3
