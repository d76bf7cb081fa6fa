"""The requests that pxcache sends on its own account: renewals, limit tests, shadow checks, warm-ups and probes.

Three rules hold for all of them. A request is sent only if it is inert, so that the provider repeats no action. What it
can cost at worst is reserved under its caps before it leaves. What it did cost is logged as a loss.

`request` prices them and makes their events. `renewal`, `warm_up` and `probes` build their bodies. `pauses` plans the
renewals of an idle conversation, and `renewing` and `shadow` decide what to send next. Nothing here sends anything.
"""
