"""`logitd check`: is a model right on this device, does it keep its bits, and how fast is it?"""
