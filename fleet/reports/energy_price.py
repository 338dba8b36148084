"""The price at which reports cost energy."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core.locking import exclusive
from fleet.reports.models import EnergyPrice
from gpufleet import schemas
from gpufleet.errors import InvalidField, InvalidInput
from gpufleet.fields import Line, Strict
from gpufleet.inventory.schema import Number, none_is


class NewPrice(Strict):
    price_per_kwh: Annotated[Annotated[Number, Field(ge=0, le=10**6)] | None, none_is(None)] = Field(
        None, description="Null removes the price."
    )
    currency: Line = Field("", max_length=12, description="Such as EUR. By default, it stays.")

    @model_validator(mode="before")
    @classmethod
    def _names_a_price(cls, data: Any) -> Any:
        if isinstance(data, dict) and "price_per_kwh" not in data:
            raise InvalidField(("price_per_kwh", "is required; give a price, or null to remove it"))
        return data


def current() -> schemas.EnergyPrice:
    row = EnergyPrice.objects.first()
    return (
        schemas.EnergyPrice(price_per_kwh=row.per_kwh, currency=row.currency)
        if row
        else schemas.EnergyPrice()
    )


def change(by: User, asked: NewPrice) -> schemas.EnergyPrice:
    with exclusive():
        old, new = EnergyPrice.objects.first(), None
        EnergyPrice.objects.all().delete()
        if asked.price_per_kwh is not None:
            if not (currency := asked.currency or (old.currency if old else "")):
                raise InvalidInput(("currency", "is required with the first price; give one such as EUR"))
            new = EnergyPrice.objects.create(per_kwh=asked.price_per_kwh, currency=currency)
        audit.record(by, f"Changed the price of energy from {old or 'none'} to {new or 'none'}")
    return current()
