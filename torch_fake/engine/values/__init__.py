"""Following values through operators: recording, replay, random draws and finiteness."""
